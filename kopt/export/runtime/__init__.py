"""Code that is copied into generated files. It may import nothing but torch, the standard library and itself."""

from kopt.source.extract import extract


def inline(module: str, name: str) -> str:
    """The text of one top-level definition, after all that it needs. Reading it does not import torch."""
    return extract(f"{__name__}.{module}", name).text
