"""The real client inside a real campaign, when its keys or its server fail."""

import pytest

from kopt.bench import workload
from kopt.bench.server import Answer, LoopbackServer
from kopt.config.llm import LLMSettings, PerLLMSettings
from kopt.config.settings import Settings
from kopt.engine.campaign.run import run_campaign
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.records import Seed
from tests.llm.asking import KEYS
from tests.llm.samples import CANDIDATE

pytestmark = pytest.mark.anyio


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_API_KEYS", ",".join(KEYS))

    def start(server, **options):
        settings = Settings(model=("openai/mock",), base_url=server.url, concurrency=4, **options)
        workers = SimulatedWorkers(seeds=[Seed("compiler", CANDIDATE)])
        return run_campaign([workload.write_task(tmp_path)], settings, tmp_path / "out", workers=workers, reports=False)

    return start


async def test_with_no_usable_key_the_run_stops_ready_to_resume_and_no_file_holds_a_key(run, tmp_path):
    with LoopbackServer(lambda call: f"Your key is {call.key}.\n{workload.respond(call)}", revoked=KEYS) as server:
        stopped = await run(server, proposer="llm", trials=4)
        server.revoked = KEYS[:1]
        resumed = await run(server, proposer="llm", trials=4)
    assert stopped.exit_code == 4 and "no usable key" in stopped.message
    assert (resumed.exit_code, resumed.tasks[0].trials.accepted) == (0, 4)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"Your key is [key]" in stored
    assert not [key for key in KEYS if key.encode() in stored or key in stopped.message]


async def test_with_no_usable_key_the_built_in_proposer_goes_on(run):
    with LoopbackServer(revoked=KEYS) as server:
        result = await run(server, trials=5)
    assert (result.exit_code, result.tasks[0].trials.accepted) == (0, 5)


async def test_an_outage_does_not_hold_a_run_past_its_time_limit(run):
    with LoopbackServer(lambda call: Answer(status=503, headers={"retry-after": "3000"})) as server:
        result = await run(server, proposer="llm", time_limit=0.3, llm=LLMSettings(outage_s=6000, deadline_s=6000))
    assert result.tasks[0].trials.total == 0 and server.call_count <= 4


async def test_a_cost_cap_holds_with_faulty_replies(run):
    llm = LLMSettings(max_tokens=1000, backoff_s=0.001, models={"openai/mock": PerLLMSettings(1000, 1000)})
    faults = ("hang_up", None, None)
    with LoopbackServer(lambda call: Answer(workload.respond(call), breaks=faults[call.number % 3])) as server:
        result = await run(server, proposer="llm", max_cost=20, llm=llm)
    assert 10 < result.spend.cost_usd <= 20
