"""Writes a live module or function as a task file, and puts its winner to work on the caller's own weights."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from kopt.api.saved import apply_bundles, plain
from kopt.backend.application import Application
from kopt.backend.hooks import hook_of
from kopt.backend.linking import linked
from kopt.backend.modules import as_module, skeleton_of
from kopt.errors import InputError
from kopt.export.runtime.flatten import flatten, map_tensors
from kopt.export.runtime.marks import _source_mark
from kopt.export.runtime.survey import _Survey
from kopt.records import Bundle, digest
from kopt.records.pattern import Binding
from kopt.store import write_atomically
from kopt.wording import printable, shortened

MAX_QUOTED = 40_000  # characters of the module's code shown in its task file

TASK = """\
# Written by kopt.optimize from a live module. `Model()` is a copy of it, and is built like this:
{description}

import json
import pickle
import sys
from pathlib import Path

import torch


def saved_file(name):
    # The campaign keeps the module beside this file, wherever the two are moved.
    beside = Path(saved_file.__code__.co_filename).absolute().parent
    for folder in (beside / {folder!r}, beside, *map(Path, sys.path)):
        if folder.name == {folder!r} and folder.is_dir():
            return folder / name
    raise FileNotFoundError("This file needs the folder {folder} beside it. To ship kernels, use result.save().")


def load_saved(name):
    return torch.load(saved_file(name), map_location=torch.empty(0).device, weights_only=False)


def load_class():
    sys.path += [folder for folder in json.loads(saved_file("imports.json").read_bytes()) if folder not in sys.path]
    return pickle.loads(saved_file("class.pickle").read_bytes())


class Model(load_class()):
    def __init__(self):
        module = load_saved("module.pt")
        vars(self).update(vars(module))
        module.__dict__ = vars(self)  # its lambdas and bound methods still refer to it


def get_inputs():
    return load_saved("args.pt")[0]


def get_input_kwargs():
    return load_saved("kwargs.pt")[0]


def get_init_inputs():
    return []
"""

EXAMPLES = """

def get_input_sets():
    return load_saved("args.pt")


def get_input_kwarg_sets():
    return load_saved("kwargs.pt")
"""


class LiveTask:
    def __init__(self, subject: Any, calls: Sequence[tuple[tuple, dict[str, Any]]]) -> None:
        if not callable(plain(subject, "kopt.optimize")):
            raise InputError(f"kopt.optimize takes an nn.Module or a function, not a {type(subject).__name__}")
        is_module = isinstance(subject, torch.nn.Module)
        self.subject = subject if is_module else getattr(getattr(subject, "_kopt_module", None), "function", subject)
        self.module = subject if is_module else as_module(self.subject)
        name = type(subject).__name__ if is_module else getattr(subject, "__name__", "function")
        self.name = "".join(c if c.isalnum() else "_" for c in name)
        try:
            with contextlib.suppress(ValueError):  # a built-in function may have no signature
                for args, kwargs in calls:
                    inspect.signature(subject.forward if is_module else subject).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the example inputs do not fit {name}{'.forward' * is_module}: {error}") from None
        detached: dict[int, torch.Tensor] = {}  # a tensor that is passed twice stays one
        calls = [map_tensors(lambda each: detached.setdefault(id(each), each.detach()), call) for call in calls]
        self.args, self.kwargs = [list(args) for args, _ in calls], [kwargs for _, kwargs in calls]

    @property
    def device(self) -> str:
        """Where the module and its inputs are, as `--device` spells it."""
        inputs = _tensors((self.args, self.kwargs))
        devices = {str(tensor.device) for tensor in (*inputs, *self.module.parameters(), *self.module.buffers())}
        if len(devices) != 1:
            found = ", ".join(sorted(devices)) or "no tensor at all"
            raise InputError(f"the module and its example inputs must be on one device; found {found}")
        return devices.pop()

    def write(self, folder: Path) -> Path:
        """Save the module and its inputs under `folder`, and return the task file."""
        description = "\n".join(f"# {printable(line)}".rstrip() for line in self.description.splitlines())
        # Another module must not overwrite what an earlier campaign in this folder still reads.
        folder = folder.absolute() / f"saved-{digest(description)[:8]}"
        try:
            skeleton = skeleton_of(self.module)
            folder.mkdir(parents=True, exist_ok=True)
            with _unimportable_code_by_value(self.module):
                (folder / "class.pickle").write_bytes(cloudpickle.dumps(type(self.module)))
                for name, value in (("module", skeleton), ("args", self.args), ("kwargs", self.kwargs)):
                    torch.save(value, folder / f"{name}.pt", pickle_module=cloudpickle)
        except Exception as error:
            raise InputError(f"cannot save {self.name} and its inputs for the workers in {folder}: {error}") from error
        search_path = list(dict.fromkeys(str(Path(entry).absolute()) for entry in sys.path))
        write_atomically(folder / "imports.json", json.dumps(search_path))
        path = folder / f"{self.name}.py"
        write_atomically(
            path, TASK.format(description=description, folder=folder.name) + EXAMPLES * (len(self.args) > 1)
        )
        return path

    @functools.cached_property
    def description(self) -> str:
        """For LLMs to read. It also makes a changed module a changed task, which a campaign will not resume."""
        parts = dict(self.module.named_modules())
        settings = [
            f"{path or 'self'}.{name} = {value!r}"
            for path, part in parts.items()
            if not type(part).__module__.startswith("torch.")
            for name, value in vars(part).items()
            if isinstance(value, (int, float, str)) and not name.startswith("_")
        ]
        calls = map_tensors(lambda t: f"{t.dtype}{list(t.shape)}", list(zip(self.args, self.kwargs, strict=True)))
        inputs = " or ".join(map(str, calls))
        classes = {kind: None for part in parts.values() for kind in type(part).__mro__[:-1]}
        own = [kind for kind in classes if not kind.__module__.startswith(("torch.", "typing", "abc"))]
        marks = sorted(_Survey(self.module, type(self.module)).digests(_source_mark).items())
        settings.append(f"The digest of all its settings and code is {digest(repr(marks))}.")
        text = "\n\n".join(
            [repr(self.module), "\n".join(settings), f"Called with {inputs}", *_quotes(own, self.subject)]
        )
        return text if len(text) <= MAX_QUOTED else f"{shortened(text, MAX_QUOTED)} {digest(text)}"

    def with_pattern(self, bundle: Bundle) -> Bundle:
        """The campaign's winner, as it is saved and applied."""
        bundle = replace(bundle, binding=Binding("module" if self.subject is self.module else "function"))
        if bundle.backward:  # an operator in another compiler's graph would have no gradient
            return bundle
        calls = [(tuple(args), kwargs) for args, kwargs in zip(self.args, self.kwargs, strict=True)]
        # A size of 1 would be fixed in the graph.
        general = max(calls, key=lambda call: sum(size > 1 for t in _tensors(call) for size in t.shape))
        return linked(bundle, self.module, general)

    def adopt(self, bundle: Bundle) -> Any:
        """Another module of the caller's class, on its submodules, weights and hooks, which runs the winner."""
        if self.subject is not self.module:
            return apply_bundles(self.subject, [bundle])
        fast = object.__new__(type(self.module))
        vars(fast).update(vars(self.module))
        Application([bundle], type(fast).__name__).attach(fast)
        hook = hook_of(fast)
        assert hook is not None and isinstance(hook.handler, Application)
        if (refusal := hook.handler.guard_of(hook).refusal()) and refusal[0] == "settings":
            warnings.warn(
                f"The workers' copy of {self.name} is not the same as it: {refusal[1].partition(';')[0]}. "
                "They import its code anew, so they do not see what this process has patched or set there. "
                "The result runs the original code.",
                stacklevel=3,
            )
        return fast


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def _quotes(classes: list[type], subject: Any) -> Iterator[str]:
    """The source of the classes' methods, and of the functions beside them that those call."""
    pending = [(f"{kind.__name__}.", item) for kind in classes for item in vars(kind).values()] + [("", subject)]
    seen = set()
    for owner, item in pending:
        function = inspect.unwrap(item) if inspect.isfunction(item) else None
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        code = function.__code__
        called = [function.__globals__.get(name) for name in code.co_names]
        pending += [("", other) for other in called if getattr(other, "__module__", None) == function.__module__]
        try:
            yield f"{owner}{function.__name__}:\n{textwrap.dedent(inspect.getsource(function))}"
        except (OSError, TypeError):
            constants = [value for value in code.co_consts if not inspect.iscode(value)]
            mark = hashlib.blake2b(code.co_code + repr((constants, code.co_names)).encode(), digest_size=8)
            yield f"{owner}{function.__name__}: its source is not available (bytecode {mark.hexdigest()})"


@contextlib.contextmanager
def _unimportable_code_by_value(module: torch.nn.Module) -> Iterator[None]:
    """Classes from files that were loaded by path cannot be imported by a worker, so their code travels."""
    names = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    names = names.union([getattr(vars(module).get("function"), "__module__", None) or "__main__"]) - {"__main__"}
    already = cloudpickle.list_registry_pickle_by_value()
    hidden = [sys.modules[name] for name in names - already if name in sys.modules and not _importable(name)]
    for file in hidden:
        cloudpickle.register_pickle_by_value(file)
    try:
        yield
    finally:
        for file in hidden:
            cloudpickle.unregister_pickle_by_value(file)


def _importable(name: str) -> bool:
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
