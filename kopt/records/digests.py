"""Short, stable names for texts."""

from __future__ import annotations

import hashlib


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()
