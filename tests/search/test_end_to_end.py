"""Every strategy through the real engine and the real HTTP client, with a loopback server for the model."""

import pytest

from kopt.bench.server import LoopbackServer
from kopt.config.search import SearchSettings
from kopt.config.settings import Settings
from kopt.engine.campaign.run import run_campaign
from kopt.engine.search import strategies
from kopt.records import Seed
from tests.engine.fakes import kernel, make_task
from tests.search.harness import Workers, code, judge, outcome_of

EXPECTED_ORIGIN = {
    "auto": "llm:de",
    "regions": "llm:de",
    "hill": "llm:hill",
    "ga": "llm:ga",
    "de": "llm:de",
    "search": "llm:memory_and_tuning",
    "analysis": "llm:rescue",
    "hybrid": "llm:rescue",
    "adaptive": "llm:rescue",
    "route": "llm:rescue",
}


def respond(call):
    """A wrong kernel first, then slow ones that improve."""
    if "Write no code" in call.prompt:
        return '{"bound": "memory", "advice": "Fuse.", "plan": "Fuse."}'
    if call.number == 1:
        return code(1, 0, extra="BROKEN = True\n")
    return f"Here it is.\n{code(0.2 + call.number / 100, call.number)}\nIt should be faster."


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("name", strategies.NAMES)
async def test_a_strategy_improves_on_its_seeds(tmp_path, name):
    pool = Workers(judge=judge, seeds=[Seed("compiler", kernel(10))], device_s=0, compile_s=0)
    search = SearchSettings(population=6, generations=2, tune_trials=1, stall_trials=4, knob_share=0.2)
    with LoopbackServer(respond=respond) as server:
        settings = Settings(
            model=("openai/mock",), base_url=server.url, strategy=name, concurrency=2, trials=30, search=search
        )
        result = await run_campaign([make_task()], settings, tmp_path, workers=pool, reports=False)
    outcome = outcome_of(tmp_path)
    assert result.exit_code == 0
    assert {"compiler", "llm:seed", "llm:repair", "knobs:tune", EXPECTED_ORIGIN[name]} <= {
        trial.origin for trial in outcome.trials
    }
    assert outcome.best.score > 0.22
    assert outcome.record.spend.calls == len(server.calls)
