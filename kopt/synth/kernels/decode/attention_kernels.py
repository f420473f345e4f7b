"""One query a head against a cache. Programs share out its blocks in turn, and read only those that are visible.

A cache's layout is an offset, and the strides of a sequence, a head, a position and a feature. The newest key and
value are not read from the cache: one program makes them, attends to them and stores them.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.kernels.decode.overlap_kernels import let_next_start, overlap_options, prefetch_lines, wait_for_earlier


@triton.jit
def place_in_cache(layout, batch, head, key, feature):
    return layout[0] + batch * layout[1] + head * layout[2] + key * layout[3] + feature * layout[4]


@triton.jit
def visible_turns(
    batch, split, length, operands, hides: tl.constexpr,
    LONGEST: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The range of this program's turns outside which every key is hidden."""
    turns = tl.cdiv(tl.cdiv(length, BLOCK) - split, SPLITS)
    if LONGEST <= SPLITS * BLOCK:
        return 0, 1
    elif hides is None:
        return 0, turns
    else:
        least = tl.full((8, BLOCK), 2**30, tl.int32)
        most = tl.full((8, BLOCK), -1, tl.int32)
        for start in tl.range(0, turns, 8, num_stages=1):
            turn = start + tl.arange(0, 8)[:, None]
            key = (turn * SPLITS + split) * BLOCK + tl.arange(0, BLOCK)[None, :]
            is_visible = (key < length) & ~hides(batch, key, key < length, operands)
            least, most = tl.where(is_visible, tl.minimum(least, turn), least), tl.where(is_visible, turn, most)
        return tl.min(least), tl.max(most) + 1


@triton.jit
def prefetch_block(cache, layout, batch, head, key, width, BLOCK: tl.constexpr):
    LINE: tl.constexpr = 1024 // cache.dtype.element_ty.primitive_bitwidth
    feature = tl.arange(0, (BLOCK + LINE - 1) // LINE)[None, :] * LINE
    prefetch_lines(cache + place_in_cache(layout, batch, head, key, tl.minimum(feature, width - 1)))


@triton.jit
def attend_to_cache(
    parts, out, grown, operands, keys, values, layouts, length, visible, heads, group, depth, width,
    read_query: tl.constexpr, read_key: tl.constexpr, read_value: tl.constexpr, locate: tl.constexpr,
    adjust: tl.constexpr, hides: tl.constexpr, write: tl.constexpr,
    COPIES: tl.constexpr, SETS_ASIDE: tl.constexpr, OVERLAPS: tl.constexpr, PREFETCHES: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    AHEAD: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, LONGEST: tl.constexpr,
):  # fmt: skip
    """The caches hold `length` positions, for `heads` heads that a `group` of queries each shares.

    The newest position, if there is one, is attended to if it is below `visible`. It goes into the caches, or into two
    `grown` ones, to which the kernel COPIES the rest. `layouts` lists the two that it reads, then the two it writes.
    If it SETS_ASIDE the newest position for `store_newest`, `grown` takes its rows and its places.
    """
    let_next_start(OVERLAPS)
    batch, own = (tl.program_id(0) // heads).to(INDEX), (tl.program_id(0) % heads).to(INDEX)
    split = tl.program_id(1)
    new_keys, new_values = grown if COPIES else (keys, values)
    if PREFETCHES and AHEAD:
        first, last = visible_turns(batch, split, length, operands, hides, LONGEST, SPLITS, BLOCK)
        for early_turn in tl.range(first, tl.minimum(last, first + AHEAD), num_stages=1):
            early = tl.minimum((early_turn * SPLITS + split) * BLOCK + tl.arange(0, BLOCK)[:, None], length - 1)
            if hides is not None and LONGEST <= SPLITS * BLOCK:
                early = tl.where(hides(batch, early, True, operands), 0, early)
            prefetch_block(keys, layouts[0], batch, own, early, depth, BLOCK_D)
            prefetch_block(values, layouts[1], batch, own, early, width, BLOCK_W)
    wait_for_earlier(OVERLAPS)

    member = tl.arange(0, BLOCK_G)[:, None]
    head, has_head = own * group + member, member < group
    d, w = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_W)[None, :]
    query = read_query(batch, head, has_head, d, operands).to(keys.dtype.element_ty)
    peak = tl.full((BLOCK_G, 1), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_G, 1), tl.float32)
    total = tl.zeros((BLOCK_G, BLOCK_W), tl.float32)
    newest = -1
    if locate is not None:
        newest = locate(batch, operands)
        new_key = read_key(batch, own, d, operands).to(keys.dtype.element_ty)
        new_value = read_value(batch, own, w, operands).to(values.dtype.element_ty)
        score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1, keep_dims=True)
        score = adjust(score, batch, head, has_head, newest + tl.zeros((1, 1), tl.int32), newest < visible, operands)
        peak = tl.where(split == 0, score, peak)
        mass = tl.where(peak == float("-inf"), 0.0, 1.0)
        total = mass * new_value.to(tl.float32)
    first, last = visible_turns(batch, split, length, operands, hides, LONGEST, SPLITS, BLOCK)
    if SETS_ASIDE:
        row = grown[0] + tl.program_id(0) * (depth + width)
        tl.store(row + d, new_key, mask=(split == 0) & (d < depth))
        tl.store(row + depth + w, new_value, mask=(split == 0) & (w < width))
        tl.store(grown[1] + tl.program_id(0) + tl.zeros((1, 1), tl.int32), newest, mask=split == 0)
    elif locate is not None:
        tl.store(new_keys + place_in_cache(layouts[2], batch, own, newest, d), new_key, (split == 0) & (d < depth))
        tl.store(
            new_values + place_in_cache(layouts[3], batch, own, newest, w), new_value, mask=(split == 0) & (w < width)
        )

    for turn in range(first, last):
        key = ((turn * SPLITS + split) * BLOCK + tl.arange(0, BLOCK)).to(INDEX)
        has_key = (key < length) & (key != newest)
        if hides is not None and LONGEST <= SPLITS * BLOCK:
            has_key &= ~hides(batch, key, has_key, operands)
        has_d, has_w = has_key[:, None] & (d < depth), has_key[:, None] & (w < width)
        old_keys = tl.load(keys + place_in_cache(layouts[0], batch, own, key[:, None], d), mask=has_d, other=0.0)
        old_values = tl.load(values + place_in_cache(layouts[1], batch, own, key[:, None], w), mask=has_w, other=0.0)
        if COPIES:
            tl.store(new_keys + place_in_cache(layouts[2], batch, own, key[:, None], d), old_keys, mask=has_d)
            tl.store(new_values + place_in_cache(layouts[3], batch, own, key[:, None], w), old_values, mask=has_w)
        scores = tl.dot(query, old_keys.T, input_precision=PRECISION)
        scores = adjust(scores, batch, head, has_head, key[None, :], has_key[None, :], operands)
        earlier, peak = peak, tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        level = tl.where(peak == float("-inf"), 0.0, peak)
        powers, kept = tl.exp(scores - level), tl.exp(earlier - level)
        mass = mass * kept + tl.sum(powers, 1, keep_dims=True)
        total = tl.dot(powers.to(old_values.dtype), old_values, total * kept, input_precision=PRECISION)

    result = total / tl.where(mass == 0, 1.0, mass)
    if SPLITS == 1:
        write(out, result, batch, head, has_head, w, operands)
    else:
        part = parts + ((batch * heads * group + head) * SPLITS + split) * (BLOCK_W + 4)
        tl.store(part + w, result, mask=has_head)
        tl.store(part + BLOCK_W, peak + tl.log(mass), mask=has_head)


@triton.jit
def merge_cache_parts(
    parts, out, operands, SPLITS: tl.constexpr, heads, write: tl.constexpr,
    OVERLAPS: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    part = parts + (tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)[:, None]) * (BLOCK_W + 4)
    w = tl.arange(0, BLOCK_W)[None, :]
    wait_for_earlier(OVERLAPS)
    levels, results = tl.load(part + BLOCK_W), tl.load(part + w)
    level = tl.max(levels, 0, keep_dims=True)
    shares = tl.exp(levels - tl.where(level == float("-inf"), 0.0, level))
    mass = tl.sum(shares, 0, keep_dims=True)
    result = tl.sum(shares * results, 0, keep_dims=True) / tl.where(mass == 0, 1.0, mass)
    write(out, result, tl.program_id(0) // heads, tl.program_id(0) % heads, True, w, operands)


def launch_attend_to_cache(
    kernel: triton.JITFunction, knobs: dict, merge_kernel: triton.JITFunction, out: torch.Tensor, grown: tuple,
    operands: tuple, programs: int, group: int, block_w: int, overlaps: bool, checks: bool,
) -> None:  # fmt: skip
    splits = knobs["SPLITS"]
    parts = out.new_empty((programs * group * splits, block_w + 4), dtype=torch.float32) if splits > 1 else out
    kernel[programs, splits](parts, out, grown or None, *operands, **knobs, **overlap_options(overlaps, checks))
    if splits > 1:
        warps = 1 if splits * block_w <= 2048 else 4
        merge_kernel[(programs * group,)](parts, out, *operands, splits, num_warps=warps, **overlap_options(overlaps))


@triton.jit
def store_newest(operands, layers, layouts, heads, depth, width, BLOCK: tl.constexpr):
    """A layer is its two caches, the rows and the places that were set aside, and an offset into each cache."""
    keys, values, rows, places = layers[0][0] + layers[0][4], layers[0][1] + layers[0][5], layers[0][2], layers[0][3]
    for at in tl.static_range(1, len(layers)):
        is_own = tl.program_id(1) == at
        keys = tl.where(is_own, layers[at][0] + layers[at][4], keys)
        values = tl.where(is_own, layers[at][1] + layers[at][5], values)
        rows, places = tl.where(is_own, layers[at][2], rows), tl.where(is_own, layers[at][3], places)
    program, feature = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    batch, head, place = program // heads, program % heads, tl.load(places + program)
    row = rows + program * (depth + width) + feature
    key, value = tl.load(row, mask=feature < depth), tl.load(row + depth, mask=feature < width)
    tl.store(keys + place_in_cache(layouts[0], batch, head, place, feature), key, mask=feature < depth)
    tl.store(values + place_in_cache(layouts[1], batch, head, place, feature), value, mask=feature < width)


def launch_store_newest(kernel: triton.JITFunction, operands: tuple, programs: int, layers: int) -> None:
    kernel[programs, layers](*operands, num_warps=1)
