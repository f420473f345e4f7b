"""Wraps scheduled kernels, their knobs and the function that launches them into a launcher."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from kopt.synth.codegen.activations import functions_for
from kopt.synth.codegen.templates import Knobs, knob_tables
from kopt.synth.codegen.waiting import WAITING
from kopt.synth.graph.launcher import Launcher, Layout
from kopt.synth.kernels.reduction.schedule import Limits, warps_for
from kopt.synth.kernels.reduction.spelling import Body, choices
from kopt.synth.kernels.reduction.terms import Buffer
from kopt.synth.kernels.reduction.tiling import Kernel

_HELPERS = '''\
@triton.jit
def _prod(a, b):
    return a * b


@triton.jit
def _finite_shift(top):
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def _add_exponents(top, total, other_top, other_total):
    highest = _max(top, other_top)
    shift = _finite_shift(highest)
    return highest, total * tl.exp(top - shift) + other_total * tl.exp(other_top - shift)


@triton.jit
def _add_moments(count, mean, squares, other_count, other_mean, other_squares):
    # Deviations from a running mean do not cancel, as a sum of squares does when the mean is large.
    both = count + other_count
    gap = other_mean - mean
    move = gap * (other_count / tl.maximum(both, 1.0))
    return both, mean + move, squares + other_squares + gap * (move * count)


@triton.constexpr_function
def _power_of_two(count, least):
    return max(least, 1 << (count - 1).bit_length())


@triton.jit
def _exchange(slot, member, members: tl.constexpr, threads: tl.constexpr, patience, first, second, third, empty):
    """Sends three numbers to the team, and returns everybody's. Beyond the last member they are (empty, 0, 0)."""
    word = tl.arange(0, 4)
    message = tl.where(word == 0, first, tl.where(word == 1, second, third))
    tl.store(slot + member * 4 + word, _as_message(message))
    sender = tl.arange(0, _power_of_two(members, threads))
    words, patience = _receive(slot + sender[:, None] * 4 + word[None, :], sender[:, None] < members, patience)
    even, odd = tl.split(tl.reshape(words, (sender.numel, 2, 2)))
    firsts, thirds = tl.split(even)
    seconds, _ = tl.split(odd)
    return tl.where(sender < members, firsts, empty), seconds, thirds, patience
'''
_FUNCTIONS = {re.findall(r"def (\w+)", text)[0]: text + "\n" for text in _HELPERS.strip().split("\n\n\n")}


def launcher_for(
    name: str, kernels: Sequence[Kernel], inputs: Sequence[Buffer], outputs: Mapping[Buffer, Layout], limits: Limits
) -> Launcher:
    host = [f"def {name}({', '.join(each.name for each in inputs)}):", f"    device = {inputs[0].name}.device"]
    for buffer, layout in outputs.items():
        allocation = f"torch.empty_strided({layout.shape}, {layout.stride}, dtype={layout.dtype}, device=device)"
        host.append(f"    {buffer.name} = {allocation}")
    definitions = []
    for position, kernel in enumerate(kernels, 1):
        title = f"{name}_kernel" if len(kernels) == 1 else f"{name}_pass{position}"
        body = Body(kernel, limits.is_gpu)
        read = [term.detail for term in kernel.terms if term.op == "load"]
        buffers = list(dict.fromkeys([*read, *(store.buffer for store in kernel.stores)]))
        for buffer in (store.buffer for store in kernel.stores if store.buffer.scratch):
            host.append(f"    {buffer.name} = torch.empty({buffer.scratch}, dtype=torch.float32, device=device)")
        pointers = [each.name for each in buffers] + (["mailboxes"] if kernel.team else [])
        definitions += [_knobs(title, body, limits), _definition(title, body, pointers)]
        host += [f"    {line}" for line in (_team_launch if kernel.team else _launch)(title, body, pointers)]
    host.append(f"    return {', '.join(each.name for each in outputs)}")
    source = "\n\n\n".join([*definitions, "\n".join(host)]) + "\n"
    return Launcher(name, source, _shared(source))


def _definition(title: str, body: Body, pointers: Sequence[str]) -> str:
    knobs = [f"{body.knob(dim)}: tl.constexpr" for dim in body.tiled if body.knob(dim)]
    knobs += ["THREADS: tl.constexpr"] if body.kernel.team else []
    return "\n".join(["@triton.jit", f"def {title}({', '.join([*pointers, *knobs])}):", *body.lines])


def _knobs(title: str, body: Body, limits: Limits) -> str:
    allowed = {str(body.knob(dim)): choices(dim) for dim in body.tiled if body.knob(dim)}
    default: Knobs = {str(body.knob(dim)): dim.block for dim in body.tiled if body.knob(dim)}
    settings = [default]
    if limits.is_gpu:
        default["num_warps"] = warps = warps_for(body.kernel)
        allowed["num_warps"] = [1, 2, 4, 8, 16, 32]
        settings.append({**default, "num_warps": max(1, warps // 2)})
    for knob in list(allowed)[:2]:
        settings += [
            {**default, knob: block} for block in (default[knob] * 2, default[knob] // 2) if block in allowed[knob]
        ]
    return knob_tables(title, settings, allowed)


def _launch(title: str, body: Body, pointers: Sequence[str]) -> list[str]:
    kernel = body.kernel
    programs = body.blocks(kernel.having("parallel"), f'{title.upper()}_KNOBS["{{}}"]')
    programs += f" * {kernel.parts.size}" if kernel.parts else ""
    return [f"grid = ({programs},)", f"{title}[grid]({', '.join(pointers)}, **{title.upper()}_KNOBS)"]


def _team_launch(title: str, body: Body, pointers: Sequence[str]) -> list[str]:
    rows, knobs = body.kernel.blocks("parallel"), f"{title.upper()}_KNOBS"
    members = body.blocks(body.kernel.having("long"), f'{knobs}["{{}}"]')
    return [
        f"members = {members}",
        f"mailboxes = _mailboxes({rows * len(body.exchanges) * 4} * members, device)",
        f'threads = 32 * {knobs}["num_warps"]',
        "# Each program is held to half of a multiprocessor's registers, and the launch checks that all of them fit.",
        'options = {"maxnreg": min(255, 32768 // threads), "launch_cooperative_grid": True}',
        f"teams = min({rows}, 2 * torch.cuda.get_device_properties(device).multi_processor_count // members)",
        "if not teams:",
        '    raise RuntimeError(f"a row needs {members} programs, more than the device holds at once")',
        f"{title}[(teams * members,)]({', '.join(pointers)}, THREADS=threads, **options, **{knobs})",
        "_check_waits(mailboxes)",
    ]


def _shared(source: str) -> tuple[str, ...]:
    needed: list[str] = []
    for name, text in reversed(_FUNCTIONS.items()):  # each calls only those above it
        if re.search(rf"(?<![\w.]){name}\b", "".join([source, *needed])):
            needed.insert(0, text)
    waiting = (WAITING,) if "_exchange(" in source else ()
    return (*functions_for("".join([source, *needed])), *waiting, *needed)
