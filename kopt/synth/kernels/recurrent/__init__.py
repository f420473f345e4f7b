"""Kernels for RNN, GRU and LSTM layers."""
