"""Winners kept between campaigns, as bundles in a folder that several runs may share.

No lock is taken. An entry is written aside and renamed into place, so a reader finds a whole one or none.
"""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kopt.errors import InputError
from kopt.records import Bundle, Key, digest
from kopt.store import bundles
from kopt.store.files import PARTIAL_SUFFIX, writing

MAX_ENTRIES = 1000
MAX_BYTES = 128 * 2**20
LEAST_SIMILARITY = 0.8
_ABANDONED_AFTER_S = 3600


class Library:
    def __init__(self, folder: Path) -> None:
        # Each format has its own subfolder, so that older and newer releases can share the library.
        self.folder = folder / f"format-{bundles.FORMAT}"

    def find(self, key: Key) -> Bundle | None:
        return _load(self.folder / key.digest)

    def similar(self, key: Key, kind: str, operations: dict[str, int]) -> list[Bundle]:
        """Winners of other tasks on this kind of device that do much the same, the most alike first."""

        def likeness(bundle: Bundle) -> float:
            return 2.0 if bundle.key.computation == key.computation else _cosine(bundle.operations, operations)

        near = [
            bundle
            for bundle in self._entries()
            if bundle.key != key and bundle.kind == kind and (bundle.key.target == "cpu") == (key.target == "cpu")
            if likeness(bundle) >= LEAST_SIMILARITY
        ]
        return sorted(near, key=lambda each: (round(likeness(each), 2), each.key.target == key.target, _gain(each)))[
            ::-1
        ]

    def mark_used(self, key: Key) -> None:
        """What was used last is dropped last."""
        with suppress(OSError):
            (self.folder / key.digest / ".used").touch()

    def keep(self, bundle: Bundle, *, outrun: str | None = None) -> bool:
        """Whether it was kept. Raises `Stopped` if the disk refuses.

        An entry with a greater speed-up stays, unless `outrun` is its `code_digest`: this one has met and beaten it.
        """
        earlier = self.find(bundle.key)
        if earlier and _gain(earlier) > _gain(bundle) and code_digest(earlier) != outrun:
            return False
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", self.folder, ignore_cleanup_errors=True) as aside:
                new = bundles.save_bundle(bundle, Path(aside))
                home = self.folder / new.name
                with suppress(FileNotFoundError):
                    home.rename(Path(aside, "replaced"))
                with suppress(OSError):  # another run has just put its own there
                    new.rename(home)
            self._trim()
        return True

    def _entries(self) -> Iterator[Bundle]:
        with suppress(OSError):
            yield from filter(None, map(_load, bundles.bundle_folders(self.folder)))

    def _trim(self) -> None:
        entries = []
        for home in bundles.bundle_folders(self.folder):
            with suppress(OSError):  # another run is replacing it
                files = [path.stat() for path in home.iterdir()]
                used = max((each.st_mtime for each in files), default=0.0)
                entries.append((used, sum(each.st_size for each in files), home))
        total = 0
        for count, (_, size, home) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if count > MAX_ENTRIES or total > MAX_BYTES:
                shutil.rmtree(home, ignore_errors=True)
        for leftover in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(leftover)


def code_digest(bundle: Bundle) -> str:
    return digest(repr([variant.source for variant in bundle.variants]))


def _load(home: Path) -> Bundle | None:
    """A damaged entry counts as absent, and the next winner with its key replaces it."""
    try:
        return bundles.load_bundle(home)
    except InputError:
        return None


def _gain(bundle: Bundle) -> float:
    return bundle.audit.speedup["strongest"] if bundle.audit else 0.0


def _cosine(ours: dict[str, int], theirs: dict[str, int]) -> float:
    """On the logarithms of the counts, so that a deep model is like a shallow one of the same layers."""
    one, other = ({name: math.log1p(count) for name, count in calls.items()} for calls in (ours, theirs))
    shared = sum(one[name] * other[name] for name in one.keys() & other.keys())
    return shared and shared / math.hypot(*one.values()) / math.hypot(*other.values())
