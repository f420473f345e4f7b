"""Loads and stores. Each takes the best of three ways that its addresses and its mask allow.

1. The whole block is unmasked and evenly strided. A load then points at the tensor instead of copying it, and a
   store computes straight into the tensor; or the block moves as a tile, which may transpose or convert it. Beside
   a dot, the same goes for a ragged block, whose last rows are masked off.
2. Each row falls into runs that are evenly strided, and masked either wholly or not at all.
3. Elements move one by one. Runs that turn out to be short fall back to this.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kopt.hw.cpu.ir import ELEMENT_BYTES, Op, Value
from kopt.hw.cpu.lowering.access import Access, RowRun, Tile
from kopt.hw.cpu.lowering.buffers import Buffer
from kopt.hw.cpu.lowering.code import origin, with_entry
from kopt.hw.cpu.lowering.context import Context, lowers
from kopt.hw.cpu.lowering.dots import is_only_a_left_factor

# With more, they are a stencil's windows on one tensor, and prefetching each would be waste.
_MOST_STREAMED = 5


@lowers("tt.load")
def load(context: Context, op: Op) -> None:
    pointer, mask, other = (*op.operands, None, None)[:3]
    assert pointer is not None
    access, code = Access(context, pointer, mask), context.code
    if op in context.variation.uniform_loads:
        _load_uniform(access, op.result)
        return
    target = context.allocate(op.result)
    volatile = "isVolatile = true" in op.text
    if volatile:
        code.line("__atomic_thread_fence(__ATOMIC_ACQUIRE);")
    if not access.axes:
        index = origin(access.shape)
        fetched = f"read_{access.element}({context.at(pointer, index)})"
        code.line(
            f"{target.at(index)} = {access.enabled(index)} ? {fetched} : {context.at(other, index) if other else 0};"
        )
        return
    if not access.may_be_tile:
        _load_pieces(access, target, other)
        return

    tile = access.tile(ragged=access.may_be_ragged and (other is None or context.variation.is_uniform(other)))
    context.prefetcher.observe(op, tile.address)
    copied, filler = "1", context.at(other, origin(access.shape)) if other and tile.rows else "0"
    height = access.shape[access.axes[0]]
    if not access.converts and not volatile and context.storage.can_stay_in_place(op):
        # A dot packs its factors itself, from any strides.
        only_dots = all(user.name == "tt.dot" for user in context.storage.consumers(op.result))
        condition = tile.regular if only_dots else access.is_contiguous(tile)
        stays_ragged = bool(tile.rows) and is_only_a_left_factor(context, op.result)
        if tile.rows:
            condition += f" && ({tile.rows} == {height} || {f'{filler} == 0' if stays_ragged else 0})"
        borrowed = code.let("i32", condition, "in_place")
        window = access.window(tile, borrowed, target, any_strides=only_dots)
        rows = code.let("i32", f"{borrowed} ? {tile.rows} : {height}", "rows") if stays_ragged else ""
        context.buffers[op.result] = replace(window, rows=rows)
        copied = f"!{borrowed}"
    with code.block(f"if (!{tile.regular})"):
        _load_pieces(access, target, other)
    with code.block(f"else if ({copied})"):
        access.move_tile("read", tile, target)
        if tile.rows:
            width = access.shape[access.axes[1]]
            rest = f"{target.name} + {tile.rows} * {width}, {filler}, ({height} - {tile.rows}) * {width}"
            code.line(f"fill_{access.kind}({rest});")


def _load_uniform(access: Access, result: Value) -> None:
    tile = access.tile()
    access.code.line(f"if (!{tile.regular} || {tile.steps.get(access.axes[-1], 0)}) return WRONG_GUESS;")
    access.context.bind(result, f"read_{access.element}({tile.address})")


def _load_pieces(access: Access, target: Buffer, other: Value | None) -> None:
    code, budget = access.code, None
    if access.has_runs:
        budget = access.run_budget()
        with access.runs(budget) as run:
            _load_run(access, run, target, other)
        if budget is None:
            return
    with code.block(f"if ({budget} < 0)" if budget else ""):
        if other:
            access.context.fill(target, other)
        elif access.mask:
            code.line(f"fill_{access.kind}({target.name}, 0, {access.pointer.type.size});")
        access.move_elements("read", target)


def _load_run(access: Access, run: RowRun, target: Buffer, other: Value | None) -> None:
    context, code, axis = access.context, access.code, access.axes[-1]
    with code.block(f"if ({run.enabled})"):
        code.line(f"read_run_{access.element}(&{target.at(run.index)}, {run.address}, {run.step}, {run.length});")
    with code.block("else"):
        if other and context.variation[other][axis]:
            with code.loop(run.index[axis], f"{run.index[axis]} + {run.length}") as position:
                index = with_entry(run.index, axis, position)
                code.line(f"{target.at(index)} = {context.at(other, index)};")
        else:
            filler = context.at(other, run.index) if other else "0"
            code.line(f"fill_{access.kind}(&{target.at(run.index)}, {filler}, {run.length});")


@lowers("tt.store")
def store(context: Context, op: Op) -> None:
    pointer, value, *masks = op.operands
    access, code = Access(context, pointer, masks[0] if masks else None), context.code
    for operand in (pointer, *masks):
        _release_tensors(context, operand)
    if not access.axes:
        index = origin(access.shape)
        write = f"write_{access.element}({context.at(pointer, index)}, {context.at(value, index)});"
        code.line(f"if ({access.enabled(index)}) {write}")
        return
    if not access.may_be_tile:
        _store_pieces(access, context.copy_of(value))
        return

    tile = access.tile(ragged=access.may_be_ragged)
    staged = context.temporary(value.type.element, access.shape)
    direct, target = "0", staged
    if not access.converts:
        conditions = [access.is_contiguous(tile), *_spares_sources(access, tile, value)]
        direct = code.let("i32", " && ".join(conditions), "in_place")
        target = access.window(tile, direct, staged)
    if tile.rows:
        with code.loop(0, tile.rows) as row, code.loops(with_entry(access.shape, access.axes[0], 1)) as index:
            index = with_entry(index, access.axes[0], row)
            code.line(f"{target.at(index)} = {context.at(value, index)};")
    else:
        context.fill(target, value, _streamed(context, target, value))
    context.prefetcher.observe(op, tile.address)
    with code.block(f"if (!{tile.regular})"):
        _store_pieces(access, staged)
    with code.block(f"else if (!{direct})"):
        access.move_tile("write", tile, staged)


def _store_pieces(access: Access, staged: Buffer) -> None:
    code, budget = access.code, None
    if access.has_runs:
        budget = access.run_budget()
        with access.runs(budget) as run:
            arguments = f"&{staged.at(run.index)}, {run.address}, {run.step}, {run.length}"
            code.line(f"if ({run.enabled}) write_run_{access.element}({arguments});")
        if budget is None:
            return
    with code.block(f"if ({budget} < 0)" if budget else ""):
        access.move_elements("write", staged)


def _streamed(context: Context, target: Buffer, value: Value) -> list[Buffer]:
    """The tensors that a store of one row walks through, which the next programs most likely continue."""
    if len(value.type.long_axes) != 1:
        return []
    sources = [context.buffers[source] for source, aligned in context.storage.sources(value).items() if aligned]
    borrowed = [buffer for buffer in (target, *sources) if buffer.borrowed]
    return borrowed if len(borrowed) <= _MOST_STREAMED else []


def _release_tensors(context: Context, value: Value) -> None:
    """Copies the loads that a store's addresses or mask read in place, since the store might overwrite them."""
    for source in context.storage.sources(value):
        if context.buffers[source].borrowed:
            context.buffers[source] = context.copy_of(source)


def _spares_sources(access: Access, tile: Tile, value: Value) -> Iterator[str]:
    """Conditions under which writing the tile changes no element that `value` has yet to read."""
    for source, aligned in access.context.storage.sources(value).items():
        buffer = access.context.buffers[source]
        if not buffer.borrowed:
            continue
        size, start = ELEMENT_BYTES[source.type.element], f"(i64){buffer.name}"
        spans = [(buffer.strides[axis], source.type.shape[axis]) for axis in source.type.long_axes]
        down = " + ".join(f"reach(-{stride}, {extent})" for stride, extent in spans)
        up = " + ".join(f"reach({stride}, {extent})" for stride, extent in spans)
        apart = f"{start} + (i64)({up} + 1) * {size} <= {tile.first_byte}"
        apart += f" || {start} - (i64)({down}) * {size} > {tile.last_byte}"
        if aligned and size == access.size:
            same = [f"{buffer.strides[axis]} * {size} == {tile.steps.get(axis, 0)}" for axis in access.axes]
            same += [f"{buffer.strides[axis]} != 0" for axis in access.axes[:-1]]
            apart += f" || ({start} == {tile.address} && {' && '.join(same)})"
        yield f"({apart})"
