"""Writes a live module as a task file, and turns the exported file back into a module on the caller's weights."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import inspect
import secrets
import sys
import textwrap
import types
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from kopt.errors import InputError
from kopt.export.runtime.flatten import flatten, map_tensors
from kopt.export.runtime.marks import _source_mark
from kopt.export.runtime.survey import _Survey
from kopt.judge.task.copies import copy_module
from kopt.records import digest
from kopt.store import write_atomically
from kopt.wording import printable, shortened

MAX_QUOTED = 40_000  # characters of the module's code shown in its task file
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

TASK = """\
# Written by kopt.optimize from a live module. `Model()` is a copy of it, and is built like this:
{description}

import pickle
import sys

import torch

SAVED = {folder!r}
# In the process that called kopt.optimize, the live objects serve instead of the saved ones.
LIVE = sys.modules.get({registry!r})
sys.path += [folder for folder in {search_path!r} if not LIVE and folder not in sys.path]


def load_saved(name):
    return torch.load(f"{{SAVED}}/{{name}}", map_location=torch.empty(0).device, weights_only=False)


def load_class():
    if LIVE:
        return type(LIVE.template)
    with open(f"{{SAVED}}/class.pickle", "rb") as file:
        return pickle.load(file)


class Model(load_class()):
    def __init__(self):
        module = LIVE.copy(LIVE.template) if LIVE else load_saved("module.pt")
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
    def __init__(self, module: torch.nn.Module, calls: Sequence[tuple[tuple, dict[str, Any]]]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"kopt.optimize takes an nn.Module, not a {type(module).__name__}")
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
            raise InputError("kopt.optimize takes the plain module, not a scripted or compiled one")
        try:
            for args, kwargs in calls:
                inspect.signature(module.forward).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the example inputs do not fit {type(module).__name__}.forward: {error}") from None
        self.module = module
        self.name = "".join(c if c.isalnum() else "_" for c in type(module).__name__)
        detached: dict[int, torch.Tensor] = {}  # a tensor that is passed twice stays one
        calls = [map_tensors(lambda each: detached.setdefault(id(each), each.detach()), call) for call in calls]
        self.args, self.kwargs = [list(args) for args, _ in calls], [kwargs for _, kwargs in calls]

    @property
    def device(self) -> str:
        """Where the module and its inputs are, as `--device` spells it."""
        inputs = [leaf for leaf in flatten((self.args, self.kwargs))[0] if isinstance(leaf, torch.Tensor)]
        devices = {str(tensor.device) for tensor in (*inputs, *self.module.parameters(), *self.module.buffers())}
        if len(devices) != 1:
            found = ", ".join(sorted(devices)) or "no tensor at all"
            raise InputError(f"the module and its example inputs must be on one device; found {found}")
        return devices.pop()

    def write(self, folder: Path) -> Path:
        """Save the module and its inputs under `folder`, and return the task file."""
        description = "\n".join(f"# {printable(line)}".rstrip() for line in self._description().splitlines())
        # Another module must not overwrite what an earlier campaign in this folder still reads.
        self.folder = folder = folder.absolute() / f"saved-{digest(description)[:8]}"
        self.registry = f"kopt_live_{digest(str(folder))}"
        try:
            self.template = self._skeleton()
            folder.mkdir(parents=True, exist_ok=True)
            with _unimportable_code_by_value(self.module):
                (folder / "class.pickle").write_bytes(cloudpickle.dumps(type(self.module)))
                for name, value in (("module", self.template), ("args", self.args), ("kwargs", self.kwargs)):
                    torch.save(value, folder / f"{name}.pt", pickle_module=cloudpickle)
        except Exception as error:
            raise InputError(f"cannot save {self.name} and its inputs for the workers in {folder}: {error}") from error
        search_path = list(dict.fromkeys(str(Path(entry).absolute()) for entry in sys.path))
        path = folder / f"{self.name}.py"
        text = TASK.format(description=description, folder=str(folder), registry=self.registry, search_path=search_path)
        path.write_text(text + EXAMPLES * (len(self.args) > 1), encoding="utf-8")
        return path

    def _skeleton(self) -> torch.nn.Module:
        """A copy on the same tensors, which later changes to the caller's module do not reach."""
        tensors = [*self.module.parameters(), *self.module.buffers()]
        memo: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
        # The returned module runs the outermost hooks itself, around the fast path.
        tables = [vars(self.module)[name] for name in HOOK_TABLES]
        memo |= {id(table): type(table)() for table in tables}
        return copy_module(self.module, memo)

    def _description(self) -> str:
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
        text = "\n\n".join([repr(self.module), "\n".join(settings), f"Called with {inputs}", *_quotes(own)])
        return text if len(text) <= MAX_QUOTED else f"{shortened(text, MAX_QUOTED)} {digest(text)}"

    def adopt(self, source: str) -> torch.nn.Module:
        """The exported `ModelNew`, holding the caller's own submodules, weights and hooks."""
        live = sys.modules[self.registry] = types.ModuleType(self.registry)
        vars(live).update(template=self.template, copy=copy_module)
        name = f"{self.registry}_{secrets.token_hex(4)}"
        # Triton reads kernels from their file, which a later run of the campaign would replace.
        kept = self.folder / f"best_{digest(source)[:8]}.py"
        write_atomically(kept, source)
        spec = importlib.util.spec_from_file_location(name, kept)
        assert spec is not None and spec.loader is not None
        file = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(file)
        finally:
            del sys.modules[self.registry]
        if not hasattr(file, "_VERIFIED"):  # the strongest baseline is the module as it stands
            del sys.modules[name]
            return self.module
        # Constructing one copies the module, which only a twin needs.
        fast = file.ModelNew() if hasattr(file, "Twin") else object.__new__(file.ModelNew)
        weakref.finalize(fast, sys.modules.pop, name, None)  # or the file would keep the weights alive for ever
        vars(fast).update(vars(self.module), _kopt_guard=None)
        file.ModelNew.__name__ = type(self.module).__name__
        verified = file._VERIFIED
        digests = dict(word.partition(":")[::2] for word in verified.settings.split())
        settings = verified.reader(fast, file.Model, digests.keys(), verified.varying)
        if digests and (names := settings.differences(digests)):
            warnings.warn(
                f"The workers' copy of {self.name} differs from it in: {', '.join(names)}. They import its code anew, "
                "so they do not see what this process has patched or set there. The result runs the original code.",
                stacklevel=3,
            )
        return fast


def _quotes(classes: list[type]) -> Iterator[str]:
    """The source of the classes' methods, and of the functions beside them that those call."""
    pending = [(f"{kind.__name__}.", item) for kind in classes for item in vars(kind).values()]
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
    names = {kind.__module__ for part in module.modules() for kind in type(part).__mro__} - {"__main__"}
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
