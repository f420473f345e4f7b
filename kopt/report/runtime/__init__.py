"""The guards of best_operator.py. The exporter copies their text into it; kopt itself never imports them."""
