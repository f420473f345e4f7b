"""Devices, profilers and the code that runs inside workers."""
