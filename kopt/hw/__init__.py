"""Devices, profilers, worker processes and the CPU backend."""
