"""Numbers the tokens of a padded batch that have to be computed."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from kopt.synth.kernels.layers.tile_kernels import release_next


@triton.jit
def kept_tokens(batch, position, has_batch, length, operands, judge: tl.constexpr):
    """A wanted token that cannot see itself may see nothing and attend to padding, so its sequence is kept whole."""
    inside = has_batch & (position < length)
    is_wanted, added = judge(batch, position, has_batch, position < length, operands)
    is_wanted &= inside
    is_whole = tl.max((is_wanted & (added <= -6e4)).to(tl.int32), 1, keep_dims=True) != 0
    return (is_wanted | (is_whole & inside)).to(tl.int32), added


@triton.jit
def number_tokens(
    slots, tokens, starts, uneven, count, operands, sequences, length, judge: tl.constexpr,
    IS_DEPENDENT: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """`slots` gets each token's row, or -1, and `tokens` each row's token.

    `judge` says whether a token is wanted, and what the mask adds to its score with itself. A program numbers one
    sequence, and counts those before it for itself.
    """
    release_next(IS_DEPENDENT)
    position, own = tl.arange(0, BLOCK_S)[None, :], tl.program_id(0)
    batch = own + tl.arange(0, 1)[:, None]
    kept, added = kept_tokens(batch, position, batch < sequences, length, operands, judge)
    before = tl.zeros((BLOCK_B, BLOCK_S), tl.int32)
    for first in range(0, own, BLOCK_B):
        earlier = first + tl.arange(0, BLOCK_B)[:, None]
        before += kept_tokens(earlier, position, earlier < own, length, operands, judge)[0]
    start = tl.sum(before)
    slot, token = start + tl.cumsum(kept, 1) - 1, batch * length + position
    tl.store(slots + token, tl.where(kept != 0, slot, -1), mask=position < length)
    tl.store(tokens + slot, token, mask=kept != 0)
    tl.store(starts + own, start)
    tl.store(uneven + own, tl.max(kept * (added != 0).to(tl.int32)))
    if own == sequences - 1:
        tl.store(starts + sequences, start + tl.sum(kept))
        tl.store(count, start + tl.sum(kept))


def launch_number_tokens(
    kernel: triton.JITFunction, knobs: dict, outs: tuple[torch.Tensor, ...], operands: tuple, sequences: int
) -> None:
    kernel[(sequences,)](*outs, *operands, **knobs)
