"""Layers in 16 bits: matmuls, attention and norms, planned together so that each takes on its neighbours."""
