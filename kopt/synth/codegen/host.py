"""A generated launcher: a function that allocates its results and runs its statements, with all that those need."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kopt.source.extract import extract, module_statements
from kopt.source.outline import bound_by, undefined_names
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.specs import TensorSpec, dtype_of

# Generated code may call what these define without further ado.
_HELPERS = tuple(
    f"kopt.synth.codegen.{name}" for name in ("activations", "grids", "layouts", "planes", "tf32", "waiting")
)
_ALWAYS_IMPORTED = {"torch", "triton", "tl"}


@dataclass(frozen=True)
class Host:
    name: str
    parameters: Sequence[str]
    device: str  # an expression
    outputs: Mapping[str, TensorSpec]  # which it allocates and returns
    statements: Sequence[str]
    definitions: Sequence[str]  # kernels, their tables and their functions
    kernels: int = 0  # how many it launches
    modules: Collection[str] = ()  # of kopt, whose definitions the code names

    def launcher(self) -> Launcher:
        allocations = [
            f"{name} = torch.empty_strided({emit_size(each.shape)}, {emit_size(each.stride)}, "
            f"dtype={dtype_of(each)}, device={self.device})"
            for name, each in self.outputs.items()
        ]
        result = [f"return {', '.join(self.outputs)}"] if self.outputs else []
        return self._launcher(self.parameters, [*allocations, *self.statements, *result], self)

    def writing_into(self, dim: int) -> Launcher:
        """Its one result goes into the further argument `whole`, from `start` on. That must have its strides."""
        [(name, layout)] = self.outputs.items()
        part = f"{name} = whole.narrow({dim}, start, {emit_size(layout.shape[dim])})"
        return self._launcher([*self.parameters, "whole", "start"], [part, *self.statements], None)

    def _launcher(self, parameters: Sequence[str], lines: Sequence[str], host: Host | None) -> Launcher:
        sizes = symbols_named(lines)
        source = "\n\n\n".join([*self.definitions, function_text(self.name, [*parameters, *sizes], lines)]) + "\n"
        return Generated(
            self.name, source, shared_by(source, self.modules), kernels=self.kernels, sizes=sizes, host=host
        )


@dataclass(frozen=True)
class Generated(Launcher):
    host: Host | None = field(default=None, compare=False, repr=False)


def symbols_named(lines: Iterable[str]) -> tuple[str, ...]:
    """The free sizes that these lines need to be given."""
    return tuple(sorted({name for line in lines for name in re.findall(r"\bsize_\w+", line)}))


def function_text(name: str, parameters: Iterable[str], lines: Iterable[str], decorator: str = "") -> str:
    body = "\n".join(f"    {line}" for line in lines)
    return f"{decorator}\ndef {name}({', '.join(parameters)}):\n{body}".lstrip()


def shared_by(source: str, modules: Iterable[str] = ()) -> tuple[str, ...]:
    """Copies of the definitions that `source` names, out of these modules and the common ones."""
    wanted = undefined_names(source) - _ALWAYS_IMPORTED
    blocks: list[str] = []
    for module in (*sorted(modules), *_HELPERS):
        names = wanted & bound_by(module_statements(module))
        blocks += [block for name in sorted(names) for block in extract(module, name).blocks]
        wanted -= names
    if wanted:
        raise NameError(f"generated code names {', '.join(sorted(wanted))}, which nothing defines")
    return tuple(dict.fromkeys(blocks))
