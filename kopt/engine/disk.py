"""Keeps a folder of things that can be made again within a size."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def trim(
    folder: Path, most_bytes: int, keep: Callable[[str], bool] = lambda name: False, min_age_s: float = 0.0
) -> None:
    """Remove the entries that have gone unused for longest, until the rest fit. Others may be writing meanwhile."""
    entries = []
    for entry in folder.glob("[!.]*"):
        with suppress(OSError):
            parts = [part.lstat() for part in (entry, *entry.glob("*"))]
            files = parts[1:] or parts  # listing a folder counts as using it
            used_at = max(max(part.st_atime, part.st_mtime) for part in files)
            entries.append((used_at, entry.name, sum(max(part.st_size, 512 * part.st_blocks) for part in parts)))
    excess = sum(size for _, _, size in entries) - most_bytes
    for used_at, name, size in sorted(entries):
        if excess > 0 and not keep(name) and time.time() - used_at >= min_age_s:
            excess -= size
            with suppress(OSError):
                (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)
