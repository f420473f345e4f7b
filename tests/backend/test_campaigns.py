"""`optimize_model` as a campaign like any other: with an LLM, an interrupt and a resume."""

import json
import os
import signal

import pytest
import torch

import kopt
from kopt.bench.server import Answer, LoopbackServer

REPLY = """```python
import torch
import triton
import triton.language as tl


@triton.jit
def wave_kernel(x, gain, out, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + column
    y = tl.load(x + at) * tl.load(gain + column)
    tl.store(out + at, tl.{}(y) * y + y)


class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        wave_kernel[(len(x),)](x, self.weight_0, out, BLOCK=256)
        return (out,)
```"""


class Wave(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(256))

    def forward(self, x):
        y = x * self.gain
        return y.sigmoid() * y + y


@pytest.mark.slow
def test_an_interrupted_search_with_an_llm_resumes_and_buys_no_reply_again(tmp_path):
    model, batches = Wave().eval(), [torch.randn(rows, 256) for rows in (40, 100)]

    def respond(call):
        if call.number == 2:
            os.kill(os.getpid(), signal.SIGINT)
            return Answer(delay_s=600)
        return REPLY.format("sigmoid" if call.number == 1 else "abs")

    def optimise(out):
        settings = {"model": "openai/mock", "base_url": server.url, "proposer": "llm", "concurrency": 1, "trials": 2}
        settings |= {"time_limit": 0, "threads": 1, "compare": False, "progress": False, "out": out}
        return kopt.optimize_model(model, lambda m: [m(x) for x in batches], **settings)

    with LoopbackServer(respond) as server:
        with pytest.raises(KeyboardInterrupt, match="results so far"):
            optimise(tmp_path / "first")
        assert not list(tmp_path.rglob("*.pt"))
        result = optimise((tmp_path / "first").rename(tmp_path / "moved"))
    assert "sigmoid" in server.calls[0].prompt and server.calls[2].prompt == server.calls[1].prompt
    trials = json.loads((result.out / "summary.json").read_text())["trials"]
    assert (trials["accepted"], trials["rejected"], len(server.calls)) == (1, 1, 3)

    other, x = Wave().eval(), torch.randn(77, 256)
    wanted = other(x)
    torch.testing.assert_close(kopt.apply(other, result.save(tmp_path / "kernels"), strict=True)(x), wanted)
    assert result.agrees and kopt.stats(other).reasons.keys() <= {"baseline"}
