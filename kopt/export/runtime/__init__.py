"""Code that is copied into generated files. It may import nothing but torch and the standard library."""

from __future__ import annotations

import ast
from functools import cache
from importlib import resources


@cache
def inline(module: str, name: str) -> str:
    """The text of one top-level definition, after the imports that it uses. Reading it does not import torch."""
    text = resources.files(__name__).joinpath(f"{module}.py").read_text(encoding="utf-8")
    statements = ast.parse(text).body
    definition = next(each for each in statements if getattr(each, "name", None) == name)
    used = {each.id for each in ast.walk(definition) if isinstance(each, ast.Name)}
    imports = [
        ast.unparse(each)
        for each in statements
        if isinstance(each, ast.Import | ast.ImportFrom) and any(alias.name in used for alias in each.names)
    ]
    return "\n".join([*imports, "", "", f"{ast.get_source_segment(text, definition)}\n"]).lstrip()
