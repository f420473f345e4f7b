"""Telling a damaged store from a bug."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kopt.errors import InputError
from kopt.store.codec import Unreadable
from kopt.store.schema import DATABASE


class EmptyStore(InputError):
    pass


def is_damage(error: BaseException) -> bool:
    if isinstance(error, sqlite3.DatabaseError):
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT) or "decode to UTF-8" in str(error)
    return isinstance(error, Unreadable)


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: object) -> InputError:
    return InputError(
        f"{folder / DATABASE} is damaged, or is not a campaign's store: {cause}. The exported files beside it are "
        "still good. Put a copy of it back, or choose another --out."
    )
