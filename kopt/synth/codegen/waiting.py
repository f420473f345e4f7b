"""Functions for programs that wait for each other on a GPU.

A value is its own signal: mailboxes start as all ones, which no sender ever writes, and readers poll until no such
word is left. That takes one trip to L2 each way, and no fence. Patience counts polls, not time, so it does not run
out while another process has the card. Launches are cooperative: the driver refuses one unless all its programs fit.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

PATIENCE = 1 << 23  # polls: a few seconds


@triton.jit
def as_message(x):
    return tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)


@triton.jit
def receive(mailbox, mask, patience):
    """Waits for these words. A wait that gives up leaves no patience, so later ones end at once.

    The tile must hold at least four words a thread. Threads that shared a word could each see it at another time.
    """
    words = tl.full(mailbox.shape, -1, tl.int32)
    left = patience
    waiting = True
    while waiting:
        words = tl.load(mailbox, mask=mask, other=0, volatile=True)
        left -= 1
        waiting = (tl.max(words.to(tl.uint32, bitcast=True)) == 0xFFFFFFFF) & (left > 0)
    return words.to(tl.float32, bitcast=True), tl.where(left > 0, patience, 0)


def new_mailboxes(length: int, device: torch.device) -> torch.Tensor:
    """The last word turns to zero if a wait gives up."""
    return torch.full((length + 1,), -1, dtype=torch.int32, device=device)


def check_waits(mailboxes: torch.Tensor) -> None:
    torch._assert_async(mailboxes[-1], "a kernel gave up waiting for another of its programs")
