"""Single elements of tensors as expressions, so that a kernel can read through views and compute what is cheap."""
