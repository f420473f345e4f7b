"""Recognises the parts of a transformer layer by what they compute, however they are written."""
