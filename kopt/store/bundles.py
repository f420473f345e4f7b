"""Bundles as plain text. A folder holds any number, each in a subfolder named by its key's digest.

<digest>/bundle.json          the record, its format version and a checksum
<digest>/variant_<digest>.py  each variant's source, named by its own digest
<digest>/graph_<digest>.py    where it serves one of a model's graphs: that graph
"""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kopt.errors import InputError
from kopt.records import digest
from kopt.records.bundle import Bundle, Key
from kopt.store.files import write_atomically, writing

FORMAT = 1
RECORD = "bundle.json"
MAX_FILE_BYTES = 16 * 2**20
_SOURCE_FILE = re.compile(r"(variant|graph)_[0-9a-f]{12}\.py")
_KEY_DIGEST = re.compile(r"[0-9a-f]{24}")


def save_bundle(bundle: Bundle, folder: Path) -> Path:
    """Add it to the folder, in the place of any with its key. A kill leaves the old one or the new one."""
    home = folder / bundle.key.digest
    document = {"format": FORMAT, **msgspec.to_builtins(bundle)}
    for variant in document["variants"]:
        if (source := variant["source"]) is not None:
            variant["source"] = _file_name(source)
            write_atomically(home / variant["source"], source)
    if bundle.original is not None:
        document["original"] = _file_name(bundle.original, "graph")
        write_atomically(home / document["original"], bundle.original)
    write_atomically(home / RECORD, json.dumps(document | {"checksum": _checksum(document)}, indent=1) + "\n")
    current = {document["original"], *(variant["source"] for variant in document["variants"])}
    with writing(home):
        for path in home.iterdir():
            if _SOURCE_FILE.fullmatch(path.name) and path.name not in current:
                path.unlink(missing_ok=True)
    return home


def bundle_folders(folder: Path) -> list[Path]:
    """Raises `OSError`."""
    return sorted(path for path in folder.iterdir() if _KEY_DIGEST.fullmatch(path.name) and path.is_dir())


def load_bundles(folder: Path) -> dict[Key, Bundle]:
    """Raises `InputError` if there is none, or if any is damaged or of a newer format."""
    try:
        homes = bundle_folders(folder)
    except OSError as error:
        raise InputError(f"Cannot read saved kernels from {folder}: {error.strerror}.") from error
    if not homes:
        raise InputError(f"{folder} holds no saved kernels.")
    return {bundle.key: bundle for bundle in map(load_bundle, homes)}


def load_bundle(home: Path) -> Bundle:
    """From one bundle's own subfolder. Raises `InputError`."""
    bundle = _load_record(home)
    variants = tuple(replace(each, source=_load_source(home, each.source)) for each in bundle.variants)
    return replace(bundle, variants=variants, original=_load_source(home, bundle.original))


def _load_source(home: Path, name: str | None) -> str | None:
    if name is None:
        return None
    source = _read(home, name) if _SOURCE_FILE.fullmatch(name) else ""
    if _file_name(source, name.partition("_")[0]) != name:
        raise _damaged(home, f"{name} has changed since it was audited")
    return source


def _load_record(home: Path) -> Bundle:
    text = _read(home, RECORD)
    try:
        document = msgspec.convert(json.loads(text), dict[str, Any])
        version = msgspec.convert(document.get("format"), int)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _damaged(home, f"{RECORD} is no record of a bundle ({error})") from None
    if version > FORMAT:
        raise InputError(
            f"The saved kernels in {home} have format version {version}, from a newer kopt; this one reads up to "
            f"version {FORMAT}. Upgrade kopt."
        )
    if document.pop("checksum", None) != _checksum(document):
        raise _damaged(home, f"{RECORD} has changed since it was saved")
    try:
        return msgspec.convert(document, Bundle)
    except msgspec.ValidationError as error:
        raise _damaged(home, f"{RECORD} is no record of a bundle ({error})") from None


def _read(home: Path, name: str) -> str:
    path = home / name
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _damaged(home, f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MB")
        return path.read_text(encoding="utf-8-sig")  # a checkout may have changed its line ends
    except OSError as error:
        raise _damaged(home, f"{name} cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise _damaged(home, f"{name} is not UTF-8") from None


def _damaged(home: Path, cause: str) -> InputError:
    return InputError(f"The saved kernels in {home} are damaged: {cause}. Restore them, or save them again.")


def _file_name(source: str, kind: str = "variant") -> str:
    return f"{kind}_{digest(source.rstrip())[:12]}.py"


def _checksum(document: dict[str, Any]) -> str:
    """Of the content, so that it survives a tool that lays JSON out anew, or writes 1.0 as 1."""
    return digest(json.dumps(json.loads(json.dumps(document), parse_int=float), sort_keys=True))
