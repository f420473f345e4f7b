"""The side that runs untrusted code. It never holds an answer or a baseline's time."""
