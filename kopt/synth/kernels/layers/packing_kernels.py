"""Numbers the tokens of a padded batch that have to be computed."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl


@triton.jit
def number_tokens(
    slots, tokens, starts, uneven, count, operands, sequences, length, judge: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """`slots` gets each token's row, or -1, and `tokens` each row's token.

    `judge` says whether a token is wanted, and what the mask adds to its score with itself. A wanted token that cannot
    see itself may see nothing, and then attends to padding, so its sequence is kept whole.
    """
    position = tl.arange(0, BLOCK_S)[None, :]
    total = 0
    for first in range(0, sequences, BLOCK_B):
        batch = first + tl.arange(0, BLOCK_B)[:, None]
        has_batch, inside = batch < sequences, (batch < sequences) & (position < length)
        is_wanted, added = judge(batch, position, has_batch, position < length, operands)
        is_wanted &= inside
        is_whole = tl.max((is_wanted & (added <= -6e4)).to(tl.int32), 1, keep_dims=True) != 0
        kept = (is_wanted | (is_whole & inside)).to(tl.int32)
        lengths = tl.sum(kept, 1)
        start = (total + tl.cumsum(lengths, 0) - lengths)[:, None]
        slot = start + tl.cumsum(kept, 1) - 1
        token = batch * length + position
        tl.store(slots + token, tl.where(kept != 0, slot, -1), mask=inside)
        tl.store(tokens + slot, token, mask=kept != 0)
        tl.store(starts + batch, start, mask=has_batch)
        tl.store(uneven + batch, tl.max(kept * (added != 0).to(tl.int32), 1, keep_dims=True), mask=has_batch)
        total += tl.sum(lengths)
    tl.store(starts + sequences, total)
    tl.store(count, total)


def launch_number_tokens(kernel: triton.JITFunction, knobs: dict, outs: tuple[torch.Tensor], operands: tuple) -> None:
    kernel[(1,)](*outs, *operands, **knobs)
