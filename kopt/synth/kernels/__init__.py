"""One folder a kernel family, with its matcher, its tiling and its kernels."""
