"""Reads kopt.toml as editors save it, and finds a setting's line."""

from __future__ import annotations

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from kopt.config.settings import NO_LIBRARY
from kopt.errors import InputError

MAX_BYTES = 1_000_000


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = self._read()
        try:
            self.values = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}{self._hint(str(error))}") from None
        if "\ufffd" in repr(self.values):
            code = [line.partition("#")[0] for line in self.text.split("\n")]
            line = next((number for number, text in enumerate(code, 1) if "\ufffd" in text), 1)
            raise InputError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8")

    def _read(self) -> str:
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read the settings in {self.path}: {error.strerror}") from None
        if len(data) > MAX_BYTES:
            raise InputError(f"{self.path} is over the limit of {MAX_BYTES:,} bytes for settings")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Bytes of another encoding do no harm in comments; in values they are refused.
        text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _hint(self, message: str) -> str:
        match = re.search(r"at line (\d+)", message)
        line = self.text.split("\n")[int(match[1]) - 1] if match else ""
        if re.search("[\u2018\u2019\u201c\u201d]", line):
            return "; use straight quotes"
        if re.search("[\u00a0\u3000\u200b]", line):
            return "; that line has an unusual space character, so type its spaces again"
        if "\\" in line:
            return "; write paths with / or in single quotes"
        if re.search(r"=\s*(True|False)\b", line):
            return "; write true and false in lower case"
        return "; text needs quotes" if re.search(r"=\s*\[?\s*[A-Za-z./]", line) and "Invalid value" in message else ""

    def locate(self, key: tuple[str, ...]) -> str:
        """The file and the line of a setting, or of the inline table that holds it."""
        table: tuple[str, ...] = ()
        holder = ""
        for number, line in enumerate(self.text.split("\n"), 1):
            if header := re.match(r"\s*\[+([^\]=]+)\]+\s*(#|$)", line):
                found = table = _key(header[1])
            elif assignment := re.match(r"([^#=]+)=", line):
                found = table + _key(assignment[1])
            else:
                continue
            if found[: len(key)] == key:
                return f"{self.path}, line {number}"
            if key[: len(found)] == found:
                holder = f", line {number}"
        return f"{self.path}{holder}"

    def with_paths_resolved(self, values: dict[str, Any]) -> dict[str, Any]:
        """Paths in the file are relative to its own folder."""
        resolved = dict(values)
        if "tasks" in values:
            resolved["tasks"] = [path for pattern in values["tasks"] for path in self._matches(pattern)]
        if "out" in values:
            resolved["out"] = str(self.path.parent / Path(values["out"]).expanduser())
        if values.get("library", NO_LIBRARY).lower() != NO_LIBRARY:
            resolved["library"] = str(self.path.parent / Path(values["library"]).expanduser())
        return resolved

    def _matches(self, pattern: str) -> list[str]:
        path = self.path.parent / Path(pattern).expanduser()
        if re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", pattern):  # package.module:function
            return [pattern]
        if not re.search(r"[*?]", pattern):
            return [str(path)]
        root = Path(path.anchor) if path.is_absolute() else Path()
        return sorted(map(str, root.glob(str(path.relative_to(root))))) or [str(path)]


def _key(text: str) -> tuple[str, ...]:
    return tuple(part.strip().strip("\"'").lower().replace("-", "_") for part in text.split("."))
