"""Has pytest run the tests that need it, for their parameters and fixtures, in a module that is loaded already."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import pytest


def run_tests(module: ModuleType, path: str, names: Collection[str], on_error: Callable[[BaseException], None]) -> None:
    errors: list[BaseException] = []

    class Loaded(pytest.Module):
        def _getobj(self) -> ModuleType:
            return module

    class Plugin:
        def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> pytest.Module:
            return Loaded.from_parent(parent, path=module_path)

        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if getattr(item.cls, "__name__", item.originalname) in names]

        def pytest_exception_interact(self, call: Any) -> None:
            errors.append(call.excinfo.value)

    options = ["-q", "--assert=plain", "--capture=no", "--tb=no", "--noconftest", "-c", os.devnull]
    options += ["--rootdir", str(Path(path).parent), "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
        pytest.main([*options, path], plugins=[Plugin()])
    for error in errors:
        on_error(error)
