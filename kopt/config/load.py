"""Builds `Settings` from flags, the environment and kopt.toml, in that order of strength."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as types

from kopt.config.file import SettingsFile
from kopt.config.settings import NO_LIBRARY, Settings
from kopt.errors import InputError

DEFAULT_FILE = "kopt.toml"
NOT_FROM_ENVIRONMENT = {"tasks", "entry", "inputs", "llm", "search"}
FLAGS = {*Settings.__struct_fields__, "population", "generations", "num_seeds", "stages"} - {"tasks"}
TYPE_WORDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
}

Key = tuple[str, ...]
Locate = Callable[[Key], str]  # says where a setting was given, as the start of a message


def load_settings(
    given: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    *,
    environ: Mapping[str, str] | None = None,
    as_flags: bool = False,
) -> Settings:
    """Raises `InputError`. In `given`, None means not given, and a table's settings may be spelled `llm.max_tokens`."""
    environ = os.environ if environ is None else environ
    merged: dict[str, Any] = {}

    config = config or environ.get("KOPT_CONFIG") or (DEFAULT_FILE if Path(DEFAULT_FILE).is_file() else None)
    if config:
        file = SettingsFile(Path(config).expanduser())
        merged = file.with_paths_resolved(_checked(file.values, Settings, file.locate))

    names = set(Settings.__struct_fields__) - NOT_FROM_ENVIRONMENT
    variables = {name: environ.get(f"KOPT_{name.upper()}", "").strip() for name in names}
    present = {name: value for name, value in variables.items() if value}
    _merge(merged, _checked(present, Settings, lambda key: f"KOPT_{key[0].upper()}"))

    def locate(key: Key) -> str:
        return f"--{key[-1].replace('_', '-')}" if as_flags and key[-1] in FLAGS else ""

    _merge(merged, _checked(_nested(given or {}), Settings, locate))
    merged["library"] = _library(merged.get("library"), environ)
    try:
        return msgspec.convert(merged, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"bad settings: {error}") from None


def _library(given: str | None, environ: Mapping[str, str]) -> str:
    if given is None:
        return os.path.join(environ.get("XDG_CACHE_HOME") or "~/.cache", "kopt", "library")
    if given.lower() == NO_LIBRARY:
        return NO_LIBRARY
    if os.path.isfile(os.path.expanduser(given)):
        raise InputError(f"the library must be a folder or {NO_LIBRARY}, and {given} is a file")
    return given


def _nested(given: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in given.items():
        if value is not None:
            first, *rest = name.split(".")
            value = msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else value
            for part in reversed(rest):
                value = {part: value}
            _merge(values, {first: value})
    return values


def _merge(values: dict[str, Any], stronger: Mapping[str, Any]) -> None:
    for name, value in stronger.items():
        if isinstance(value, dict):
            if not isinstance(values.get(name), dict):
                values[name] = {}
            _merge(values[name], value)
        else:
            values[name] = value


def _checked(values: Mapping[str, Any], table: type, locate: Locate, above: Key = ()) -> dict[str, Any]:
    """`values` under their proper names and in their proper types."""
    fields = {field.name: field.type for field in msgspec.structs.fields(table)}
    checked: dict[str, Any] = {}
    for spelled, value in values.items():
        name = spelled.strip().lower().replace("-", "_")
        key = (*above, name)
        place = f"{locate(key)}: " if locate(key) else ""
        if name not in fields:
            raise InputError(f"{place}unknown setting {'.'.join((*above, spelled))!r}{_suggestion(key)}")
        if name in checked:
            raise InputError(f"{place}{'.'.join(key)} is given twice")
        if _is_table(fields[name]) and isinstance(value, dict):
            checked[name] = _checked(value, fields[name], locate, key)
            continue
        try:
            checked[name] = _converted(name, value, fields[name])
        except msgspec.ValidationError as error:
            subject = f"{locate(key)} " if locate(key).startswith(("--", "KOPT_")) else f"{place}{'.'.join(key)} "
            raise InputError(subject + _complaint(value, fields[name], str(error))) from None
    return checked


def _is_table(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)


def _kind(annotation: Any) -> types.Type:
    kind = types.type_info(annotation)
    return kind.types[0] if isinstance(kind, types.UnionType) else kind


def _converted(name: str, value: Any, annotation: Any) -> Any:
    kind = _kind(annotation)
    if isinstance(kind, types.VarTupleType) and isinstance(kind.item_type, types.StrType):
        items = value if isinstance(value, (list, tuple)) else [value]
        value = [_text(item) if name != "device" or isinstance(item, bool) else str(item) for item in items]
        if name in ("model", "device") and all(isinstance(item, str) for item in value):
            value = [part.strip() for item in value for part in _parts(item)]
    elif isinstance(kind, types.StrType):
        value = _text(value)
    elif isinstance(value, str):
        value = value.strip().lower() if isinstance(kind, types.LiteralType) else value.strip()
    converted = msgspec.convert(value, annotation, strict=False)
    if isinstance(converted, float) and not math.isfinite(converted):
        raise msgspec.ValidationError("Expected a finite number")
    return converted if isinstance(converted, (str, int, float, tuple)) else value


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parts(item: str) -> list[str]:
    # A command line or a folder may hold commas of its own.
    return [item] if item.startswith(("command/", "mailbox/")) else item.split(",")


def _complaint(value: Any, annotation: Any, message: str) -> str:
    kind = _kind(annotation)
    shown = repr(value)[:80]
    if isinstance(kind, types.LiteralType):
        return f"must be one of {', '.join(map(str, kind.values))}, not {shown}"
    if not message.startswith("Expected"):
        return f"is wrong: {message}"
    wanted, _, inner = message.removeprefix("Expected ").partition(" - at ")
    wanted = re.sub(r", got .*| \| null", "", wanted).replace("of length >= 1", "that is not empty")
    for code, words in TYPE_WORDS.items():
        wanted = wanted.replace(code, words)
    return f"is wrong at {inner.replace('$', '')}: expected {wanted}" if inner else f"must be {wanted}, not {shown}"


def all_keys(table: type = Settings, above: Key = ()) -> list[Key]:
    keys = []
    for field in msgspec.structs.fields(table):
        key = (*above, field.name)
        keys += [key, *(all_keys(field.type, key) if _is_table(field.type) else [])]
    return keys


def _suggestion(key: Key) -> str:
    if re.fullmatch(r"(\w+_)?(api_?)?keys?", key[-1]):
        return "; keys are never read from settings: put them in KOPT_API_KEYS"

    def likeness(known: Key) -> tuple[float, bool]:
        return difflib.SequenceMatcher(None, key[-1], known[-1]).ratio(), known[:-1] == key[:-1]

    nearest = max(all_keys(), key=likeness)
    if likeness(nearest)[0] < 0.5:
        return "; the settings here are " + ", ".join(known[-1] for known in all_keys() if known[:-1] == key[:-1])
    if nearest[:-1] == key[:-1]:
        return f"; did you mean {nearest[-1]!r}?"
    home = f"in [{'.'.join(nearest[:-1])}]" if nearest[:-1] else "at the top, before any [table]"
    return f"; did you mean {nearest[-1]!r}, which belongs {home}?"
