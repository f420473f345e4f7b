"""Wraps scheduled kernels, their knobs and the function that launches them into a launcher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kopt.synth.codegen.host import Host
from kopt.synth.codegen.knobs import Knobs, Setting
from kopt.synth.codegen.opcodes import Op
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.specs import TensorSpec
from kopt.synth.kernels.reduction import combiners
from kopt.synth.kernels.reduction.emit import Body, choices
from kopt.synth.kernels.reduction.expressions import Buffer
from kopt.synth.kernels.reduction.schedule import Limits, warps_for
from kopt.synth.kernels.reduction.tiling import Kernel

_TAKE_TURN = ["    tl.extra.cuda.gdc_wait()", "    tl.extra.cuda.gdc_launch_dependents()"]


def launcher_for(
    name: str,
    summary: str,
    kernels: Sequence[Kernel],
    inputs: Sequence[Buffer],
    outputs: Mapping[Buffer, TensorSpec],
    limits: Limits,
) -> Launcher:
    device = f"{inputs[0].name}.device"
    definitions, statements = [], []
    for position, kernel in enumerate(kernels, 1):
        title = f"{name}_kernel" if len(kernels) == 1 else f"{name}_pass{position}"
        body = Body(kernel, limits.is_gpu)
        read = [expr.detail for expr in kernel.exprs if expr.op == "load"]
        buffers = list(dict.fromkeys([*read, *(store.buffer for store in kernel.stores)]))
        for buffer in (store.buffer for store in kernel.stores if store.buffer.scratch):
            statements.append(f"{buffer.name} = torch.empty({buffer.scratch}, dtype=torch.float32, device={device})")
        pointers = [each.name for each in buffers] + (["mailboxes"] if kernel.team else [])
        comment = summary if len(kernels) == 1 else f"{summary} Pass {position} of {len(kernels)}."
        overlaps = limits.overlaps and not kernel.team
        definitions += [_knobs(title, body, limits), _definition(title, comment, body, pointers, overlaps)]
        statements += (
            _team_launch(title, body, pointers, device) if kernel.team else _launch(title, body, pointers, overlaps)
        )
    layouts = {buffer.name: layout for buffer, layout in outputs.items()}
    parameters = [each.name for each in inputs]
    host = Host(name, parameters, device, layouts, statements, definitions, len(kernels), [combiners.__name__])
    return host.launcher()


def _definition(title: str, comment: str, body: Body, pointers: Sequence[str], overlaps: bool) -> str:
    knobs = [f"{body.knob(dim)}: tl.constexpr" for dim in body.tiled if body.knob(dim)]
    knobs += ["THREADS: tl.constexpr"] if body.kernel.team else []
    header = ["@triton.jit", f"def {title}({', '.join([*pointers, *knobs])}):", f'    """{comment}"""']
    return "\n".join([*header, *_TAKE_TURN * overlaps, *body.lines])


def _knobs(title: str, body: Body, limits: Limits) -> str:
    allowed = {str(body.knob(dim)): choices(dim) for dim in body.tiled if body.knob(dim)}
    default: Setting = {str(body.knob(dim)): dim.block for dim in body.tiled if body.knob(dim)}
    settings = [default]
    if limits.is_gpu:
        default["num_warps"] = warps = warps_for(body.kernel)
        allowed["num_warps"] = [1, 2, 4, 8, 16, 32]
        settings.append({**default, "num_warps": max(1, warps // 2)})
    for knob in list(allowed)[:2]:
        settings += [
            {**default, knob: block} for block in (default[knob] * 2, default[knob] // 2) if block in allowed[knob]
        ]
    return Knobs(settings, allowed).tables(title)


def _arguments(body: Body, pointers: Sequence[str]) -> str:
    has_check = any(each.op == "map" and each.detail.has(Op.CHECKED) for each in body.kernel.exprs)
    return ", ".join([*pointers, *["debug=True", "sanitize_overflow=False"] * has_check])


def _launch(title: str, body: Body, pointers: Sequence[str], overlaps: bool) -> list[str]:
    kernel = body.kernel
    programs = body.blocks(kernel.having("parallel"), f'{title.upper()}_KNOBS["{{}}"]')
    programs += f" * {kernel.parts.size}" if kernel.parts else ""
    arguments = _arguments(body, pointers) + ", launch_pdl=True" * overlaps
    return [f"grid = ({programs},)", f"{title}[grid]({arguments}, **{title.upper()}_KNOBS)"]


def _team_launch(title: str, body: Body, pointers: Sequence[str], device: str) -> list[str]:
    rows, knobs = body.kernel.blocks("parallel"), f"{title.upper()}_KNOBS"
    members = body.blocks(body.kernel.having("long"), f'{knobs}["{{}}"]')
    return [
        f"members = {members}",
        f"mailboxes = new_mailboxes({rows * len(body.exchanges) * 4} * members, {device})",
        f'threads = 32 * {knobs}["num_warps"]',
        "# Each program is held to half of a multiprocessor's registers, and the launch checks that all of them fit.",
        'options = {"maxnreg": min(255, 32768 // threads), "launch_cooperative_grid": True}',
        f"teams = min({rows}, 2 * torch.cuda.get_device_properties({device}).multi_processor_count // members)",
        "if not teams:",
        '    raise RuntimeError(f"a row needs {members} programs, more than the device holds at once")',
        f"{title}[(teams * members,)]({_arguments(body, pointers)}, THREADS=threads, **options, **{knobs})",
        "check_waits(mailboxes)",
    ]
