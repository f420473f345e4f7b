"""What the lowering needs to know about a kernel before it writes any C."""
