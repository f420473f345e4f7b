"""Learns an operator's entry and arguments from the calls that its own file makes."""
