"""What one campaign finds serves the next."""

import json
from pathlib import Path

import pytest

from kopt.cli import execute
from kopt.config.load import load_settings
from kopt.errors import InputError
from kopt.records import Failure, Reason, Seed
from kopt.store import read_campaign

SOFTPLUS = """\
import torch
import triton
import triton.language as tl


@triton.jit
def softplus_kernel(x, out, n):
    at = tl.program_id(0)
    tl.store(out + at, tl.log(1 + tl.exp(-tl.abs(tl.load(x + at)))))


def softplus(x):
    out = torch.empty_like(x)
    softplus_kernel[(x.numel(),)](x, out, x.numel())
    return out


def get_inputs():
    return [torch.randn({size})]
"""
REPLY = """\
```python
@triton.jit
def softplus_kernel(x, out, n, BLOCK: tl.constexpr):
    \"""One block of elements a program.\"""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.log(1 + tl.exp(-tl.abs(tl.load(x + at, mask=at < n)))), mask=at < n)


def softplus(x):
    out = torch.empty_like(x)
    softplus_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), BLOCK=1024)
    return out
```
"""
ASK = ["--model=mailbox/box", "--proposer=llm", "--concurrency=1"]


@pytest.fixture
def run(workspace, capsys, monkeypatch):
    monkeypatch.setattr("kopt.report.charts.png", lambda chart, name: b"\x89PNG")
    monkeypatch.setenv("KOPT_LIBRARY", "library")
    Path("box").mkdir()

    def campaign(name, *flags, size=50_000, trials=1):
        Path(f"{name}.py").write_text(SOFTPLUS.format(size=size))
        Path(f"box/{name}.seed.1.reply.md").write_text(REPLY)
        given = ["--out", f"{name}-out", "--trials", str(trials), "--device=cpu", "--threads=1", "--json"]
        code = execute(["run", f"{name}.py", *given, *flags])
        captured = capsys.readouterr()
        assert code == 0, captured.err
        return json.loads(captured.out)["tasks"][0] | {"said": captured.err}

    return campaign


def by_structure(task, source):
    return 0.1 if "BLOCK=1024" in source else 0.5 if "BLOCK=" in source else 1.0


@pytest.fixture
def simulated(simulate, monkeypatch):
    """Its inputs are not known, so the size stands in for the signature."""
    from kopt.engine.campaign import recall
    from kopt.export import bundles

    def key_of(task, info, key_of=bundles.key_of):
        key = key_of(task, info)
        return type(key)(key.computation, task.source.rpartition("randn")[2], key.target)

    for module in (bundles, recall):
        monkeypatch.setattr(module, "key_of", key_of)
    simulate(baselines_ms={"original": 1.0}, judge=by_structure)


@pytest.mark.parametrize("workers", ["simulated", pytest.param("workspace", id="real", marks=pytest.mark.slow)])
def test_what_an_llm_found_once_serves_later_runs_with_no_key(run, request, workers):
    request.getfixturevalue(workers)
    assert run("asked", *ASK)["best"]["origin"] == "llm:seed"

    same, larger = run("renamed"), run("larger", size=70_001)
    assert (same["best"]["origin"], larger["best"]["origin"]) == ("library", "library:similar")
    assert min(same["speedup"]["original"], larger["speedup"]["original"]) > 1.3
    assert same["llm"]["calls"] == larger["llm"]["calls"] == 0
    with read_campaign("renamed-out") as campaign:
        assert campaign.task("renamed").audits()
    texts = [path.read_text() for path in Path("library").rglob("*.*")]
    assert [json.loads(text)["variants"][0]["llm"] for text in texts if text.startswith("{")] == ["mailbox/box"] * 2
    assert not [text for text in texts if str(Path.cwd()) in text]


def test_a_similar_winner_is_a_worked_example(run, simulated):
    run("first", *ASK)
    run("second", *ASK, size=9)
    run("alone", *ASK, "--library=off", size=9)
    prompts = [Path(f"box/{name}.seed.1.prompt.md").read_text() for name in ("first", "second", "alone")]
    assert ["One block of elements" in prompt for prompt in prompts] == [False, True, False]


def test_a_similar_winner_gives_seeds_their_starting_knobs(run, simulated, simulate):
    run("first", *ASK)
    own = SOFTPLUS.partition("@")[0] + REPLY.strip("`\npython").replace("1024", "8").replace("tl.abs", "abs")
    simulate(baselines_ms={"original": 1.0}, judge=by_structure, seeds=[Seed("recipe:any", own)])
    run("second", size=9, trials=3)
    with read_campaign("second-out") as campaign:
        sources = {trial.origin: trial.candidate.source for trial in campaign.task("second").trials(sources=True)}
    assert sources["recipe:any+library"] == own.replace("BLOCK=8", "BLOCK=1024")


def test_a_recalled_winner_proves_itself_again(run, simulated, simulate):
    run("first", *ASK)
    wrong = Failure(Reason.WRONG_VALUES, "Not any more.")
    simulate(
        baselines_ms={"original": 1.0}, judge=by_structure, audit=lambda _, text: wrong if "BLOCK" in text else 1.0
    )
    assert run("second")["best"]["origin"] == "baseline"


def test_a_library_that_cannot_be_written_costs_a_note(run, simulated):
    Path("file").touch()
    result = run("first", *ASK, "--library=file/library")
    assert result["best"]["origin"] == "llm:seed"
    assert "not kept in the library" in result["said"]


def test_where_the_library_is(workspace):
    def where(given=None, **environ):
        return load_settings({"library": given}, environ=environ).library

    assert where() == "~/.cache/kopt/library"
    assert where(XDG_CACHE_HOME="/cache") == "/cache/kopt/library"
    assert (where(KOPT_LIBRARY="OFF"), where("here", KOPT_LIBRARY="off")) == ("off", "here")
    Path("sub").mkdir()
    for value, expected in (("kept", "sub/kept"), ("off", "off")):
        Path("sub/kopt.toml").write_text(f'library = "{value}"')
        assert where(KOPT_CONFIG="sub/kopt.toml") == expected
    with pytest.raises(InputError, match="is a file"):
        where("sub/kopt.toml")
