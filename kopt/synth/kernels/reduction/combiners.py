"""Device functions that merge the states of reductions."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from kopt.synth.codegen.activations import maximum
from kopt.synth.codegen.waiting import as_message, receive


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def finite_shift(top):
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def add_exponents(top, total, other_top, other_total):
    highest = maximum(top, other_top)
    shift = finite_shift(highest)
    return highest, total * tl.exp(top - shift) + other_total * tl.exp(other_top - shift)


@triton.jit
def add_moments(count, mean, squares, other_count, other_mean, other_squares):
    # Deviations from a running mean do not cancel, as a sum of squares does when the mean is large.
    both = count + other_count
    gap = other_mean - mean
    move = gap * (other_count / tl.maximum(both, 1.0))
    return both, mean + move, squares + other_squares + gap * (move * count)


@triton.constexpr_function
def lanes_for(count, least):
    return max(least, 1 << (count - 1).bit_length())


@triton.jit
def exchange_states(slot, member, members: tl.constexpr, threads: tl.constexpr, patience, first, second, third, empty):
    """Sends three numbers to the team, and returns everybody's. Beyond the last member they are (empty, 0, 0)."""
    word = tl.arange(0, 4)
    message = tl.where(word == 0, first, tl.where(word == 1, second, third))
    tl.store(slot + member * 4 + word, as_message(message))
    sender = tl.arange(0, lanes_for(members, threads))
    words, patience = receive(slot + sender[:, None] * 4 + word[None, :], sender[:, None] < members, patience)
    even, odd = tl.split(tl.reshape(words, (sender.numel, 2, 2)))
    firsts, thirds = tl.split(even)
    seconds, _ = tl.split(odd)
    return tl.where(sender < members, firsts, empty), seconds, thirds, patience
