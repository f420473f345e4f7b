"""Parses other people's Python, quietly and from any thread."""

import ast
import threading
import warnings

# Python 3.11.5 to 3.11.7 raise SystemError when two threads build syntax trees, and warning filters are global.
_one_at_a_time = threading.RLock()


def parse_module(source: str | bytes, filename: str = "<unknown>", *, compiled: bool = False) -> ast.Module:
    """`compiled` also raises the errors that only the compiler finds, such as a stray `return`."""
    with _one_at_a_time, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # odd escapes in a task or a candidate are not the user's concern
        tree = ast.parse(source, filename)
        if compiled:
            compile(tree, filename, "exec", dont_inherit=True)
        return tree


def parse_expression(text: str) -> ast.expr:
    with _one_at_a_time:
        return ast.parse(text, mode="eval").body
