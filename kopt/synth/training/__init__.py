"""Seeds with a backward pass: a joint graph, cut into two halves that are compiled like any other graph."""
