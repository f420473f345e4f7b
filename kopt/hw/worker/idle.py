"""Waits until the work that paused processes have left on the GPU is done."""

import time

import torch

# Beside another context's work a launch waits for a time slice, of a millisecond or more. Alone it takes microseconds.
_PROMPT_S = 4e-4
_PROMPT_IN_A_ROW = 10
_GAP_S = 2e-4  # in which the GPU turns to any other context
_LONGEST_S = 1.0  # other programs may never leave it idle


def wait_until_idle() -> None:
    if not torch.cuda.is_initialized():
        return
    prompt, deadline = 0, time.monotonic() + _LONGEST_S
    while prompt < _PROMPT_IN_A_ROW and time.monotonic() < deadline:
        time.sleep(_GAP_S)
        began = time.perf_counter()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        prompt = prompt + 1 if time.perf_counter() - began < _PROMPT_S else 0
