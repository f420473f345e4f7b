"""What to try next: strategies, operators, the population and knob tuning."""
