"""One step of decoding: a few rows through each layer, and one query against a cache."""
