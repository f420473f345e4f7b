"""Where providers and accounts differ, each played by a loopback server with the provider's own messages."""

import json
from dataclasses import replace

import anyio
import pytest

from kopt.bench import workload
from kopt.bench.server import Answer, LoopbackServer
from kopt.config.llm import LLMSettings, PerLLMSettings
from kopt.config.settings import Settings
from kopt.engine.campaign.run import run_campaign
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.errors import Stopped
from kopt.records import Request
from tests.llm.asking import REQUEST, ask, connected, in_turn, raw

pytestmark = pytest.mark.anyio

CUT_OFF = Answer(reasoning="Let me think.", finish="length")
ONLY_RESPONSES = Answer("This model is only supported in v1/responses and not in v1/chat/completions.", status=404)
RESPONSES = {"models": {"openai/mock": PerLLMSettings(2, 10, 0.5, api="responses")}}
SPLIT = Request("Rules.", "Reference\n\n---\n\nTask")


async def limits_sent(respond, count, request=REQUEST, **options):
    async with connected(respond, **options) as (mock, proposer):
        replies = [await proposer.complete(request, str(number)) for number in range(count)]
    return [call.body["max_tokens"] for call in mock.calls], [reply.finish for reply in replies]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({}, [32_000, 64_000, 128_000, 128_000]),
        ({"model": "deepseek/mock"}, [64_000, 128_000, 128_000, 128_000]),
        ({"llm": {"max_tokens": 8000}}, [8000] * 4),
        ({"llm": {"models": {"openai/mock": PerLLMSettings(max_tokens=32_000)}}}, [32_000] * 4),
        ({"request": replace(REQUEST, max_tokens=500)}, [500] * 4),
    ],
)
async def test_a_cut_off_raises_the_limit_unless_the_user_or_a_budget_set_it(options, limits):
    assert (await limits_sent(in_turn(CUT_OFF), 4, **options))[0] == limits


@pytest.mark.parametrize(("complaint", "limit"), [("max_tokens must be at most 40,000", 40_000), ("Invalid.", 32_000)])
async def test_a_raised_limit_that_the_server_turns_down_comes_down_again(complaint, limit):
    def respond(call):
        return Answer(complaint, status=400) if call.body["max_tokens"] > 40_000 else CUT_OFF

    assert await limits_sent(respond, 3) == ([32_000, 64_000, limit, limit], ["length"] * 3)


def tokens_a_minute(limit):
    def respond(call):
        if (requested := len(call.prompt) // 4 + call.body["max_tokens"]) <= limit:
            return "Hi."
        said = (
            f"Request too large for m in organization o on tokens per min (TPM): Limit {limit}, Requested {requested}."
        )
        return Answer(said, status=429, headers={"retry-after": "500"})

    return respond


async def test_a_request_too_large_for_the_account_is_made_smaller_once_for_all():
    limits, finishes = await limits_sent(tokens_a_minute(30_000), 2)
    assert limits[0] == 32_000 and 25_000 < limits[1] == limits[2] < 30_000
    assert finishes == ["stop", "stop"]


async def test_a_prompt_too_large_for_the_account_is_shortened_or_fails_at_once():
    long = replace(REQUEST, prompt="x" * 200_000)
    assert await limits_sent(tokens_a_minute(30_000), 1, long) == ([32_000], ["error"])
    assert (await limits_sent(tokens_a_minute(30_000), 1, replace(long, short_prompt="x")))[1] == ["stop"]


async def test_an_ordinary_rate_limit_lowers_nothing():
    busy = Answer("Rate limit reached on tokens per min (TPM): Limit 90000, Used 80000, Requested 32002.", status=429)
    assert await limits_sent(in_turn(busy, "Hi."), 1) == ([32_000, 32_000], ["stop"])


async def test_a_402_that_would_do_with_fewer_tokens_keeps_the_llm_until_the_credit_is_gone():
    credit = [27_342]

    def respond(call):
        if (asked := call.body["max_tokens"]) <= credit[0]:
            return "Hi."
        said = f"This request requires more credits, or fewer max_tokens. You requested up to {asked} tokens"
        return Answer(f"{said}, but can only afford {credit[0]}.", status=402)

    async with connected(respond, model="openrouter/mock") as (_, proposer):
        for credit[0] in (27_342, 3000):
            assert (await proposer.complete(REQUEST, "a")).text == "Hi."
        credit[0] = 40
        with pytest.raises(Stopped, match="out of credit"):
            await proposer.complete(REQUEST, "b")


@pytest.mark.parametrize(
    ("options", "peak"),
    [
        ({"llm": {"key_tokens_per_minute": 70_000}}, 2),
        ({"model": "ollama/mock"}, 1),
        ({"model": "ollama/mock", "environ": {"OLLAMA_NUM_PARALLEL": "3"}}, 3),
        ({"model": "vllm/mock", "llm": {"models": {"vllm/mock": PerLLMSettings(concurrency=2)}}}, 2),
    ],
)
async def test_no_more_is_sent_than_the_account_or_the_server_takes_at_once(options, peak):
    async with connected(in_turn(Answer("Hi.", delay_s=0.03)), **options) as (mock, proposer):  # noqa: SIM117
        async with anyio.create_task_group() as group:
            for number in range(6):
                group.start_soon(proposer.complete, REQUEST, str(number))
    assert (mock.call_count, mock.peak_in_flight <= peak) == (6, True)


async def test_an_llm_of_the_responses_api_is_found_there():
    def respond(call):
        return Answer("Hi.", reasoning="Hm.") if call.path == "/v1/responses" else ONLY_RESPONSES

    llm = {"models": {"openai/mock": PerLLMSettings(extra={"reasoning_effort": "low"})}}
    async with connected(respond, llm=llm) as (mock, proposer):
        replies = [await proposer.complete(REQUEST, name) for name in "ab"]
    assert [(reply.text, reply.reasoning, reply.usage.input_tokens) for reply in replies] == [("Hi.", "Hm.", 5)] * 2
    assert len(mock.calls) == 3
    assert mock.calls[-1].body == {
        "model": "mock",
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": "Say hello."}],
        "store": False,
        "reasoning": {"effort": "low"},
        "stream": True,
        "max_output_tokens": 32_000,
    }


@pytest.mark.parametrize(
    ("answer", "finish", "calls"),
    [
        (Answer("Some", finish="length"), "length", 1),
        (Answer("Some", finish="content_filter"), "refusal", 1),
        (Answer("Half a reply", breaks="hang_up"), "stop", 2),
        (Answer("Half a reply", breaks="error"), "stop", 2),
        (raw('data: {"type": "response.failed", "response": {"error": {"code": "server_error"}}}\n\n'), "stop", 2),
        (raw('data: {"type": "error", "code": "rate_limit_exceeded", "message": "Slow."}\n\n'), "stop", 2),
    ],
)
async def test_how_a_response_ends(answer, finish, calls):
    reply, sent = await ask(answer, "Whole.", llm=RESPONSES)
    assert (reply.finish, len(sent)) == (finish, calls)


WHOLE = {
    "chat": {
        "choices": [{"message": {"content": "Hi", "reasoning": "Hm"}, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": 100,
            "completion_tokens": 7,
            "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        },
    },
    "responses": {
        "status": "completed",
        "error": None,
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
        ],
        "usage": {
            "input_tokens": 100,
            "output_tokens": 7,
            "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        },
    },
}


@pytest.mark.parametrize("api", WHOLE)
@pytest.mark.parametrize(("extra", "calls"), [({}, 2), ({"stream": False}, 1)])
async def test_a_reply_may_come_whole_after_a_long_silence_and_its_cache_writes_cost_more(api, extra, calls):
    def respond(call):
        if call.body["stream"] or "stream_options" in call.body:
            return Answer("Your organization must be verified to stream this model.", status=400)
        return replace(raw(json.dumps(WHOLE[api], indent=1)), delay_s=0.3)

    own = PerLLMSettings(2, 10, 0.5, extra=extra, api="responses" if api == "responses" else None)
    async with connected(respond, llm={"silence_s": 0.2 if extra else 60, "models": {"openai/mock": own}}) as pair:
        reply = await pair[1].complete(REQUEST, "a")
    assert (reply.text, reply.reasoning, len(pair[0].calls)) == ("Hi", "Hm", calls)
    assert reply.usage.cost_usd == pytest.approx((10 * 2 + 60 * 0.5 + 30 * 2.5 + 7 * 10) / 1e6)


async def test_a_recent_gpt_caches_the_stable_text_alone():
    async with connected(in_turn("Hi."), model="openai/gpt-5.6-mock") as (mock, proposer):
        for prompt in (SPLIT.prompt, f"{SPLIT.prompt} two", f"Other {SPLIT.prompt}"):
            await proposer.complete(replace(SPLIT, prompt=prompt), "a")
    first, second, other = (call.body for call in mock.calls)
    stable, rest = first["messages"][1]["content"]
    assert stable["prompt_cache_breakpoint"] == first["prompt_cache_options"] == {"mode": "explicit"}
    assert rest == {"type": "text", "text": "Task"}
    assert first["prompt_cache_key"] == second["prompt_cache_key"] != other["prompt_cache_key"]


@pytest.mark.parametrize(("model", "calls"), [("openai/gpt-5.5", 1), ("vllm/gpt-6", 1), ("openai/gpt-6", 2)])
async def test_a_server_without_cache_breakpoints_gets_none(model, calls):
    def respond(call):
        return Answer("Unknown: prompt_cache_options", status=400) if "prompt_cache" in str(call.body) else "Hi."

    async with connected(respond, model=model) as (mock, proposer):
        assert ((await proposer.complete(SPLIT, "a")).text, len(mock.calls)) == ("Hi.", calls)


async def test_the_cost_cap_holds_when_every_prompt_is_written_to_the_cache_and_limits_rise(tmp_path):
    billed = []

    def respond(call):
        sent, is_cut = len(call.system + call.prompt) // 2, call.number == 2
        received = call.body["max_tokens"] if is_cut else 10
        billed.append((1.25 * 1000 * sent + received) / 1e6)
        choice = {"message": {"content": workload.respond(call)}, "finish_reason": "length" if is_cut else "stop"}
        usage = {"prompt_tokens": sent, "completion_tokens": received}
        usage["prompt_tokens_details"] = {"cache_write_tokens": sent}
        return raw(json.dumps({"choices": [choice], "usage": usage}))

    with LoopbackServer(respond) as server:
        llm = LLMSettings(models={"openai/mock": PerLLMSettings(1000, 1)})
        settings = Settings(model=("openai/mock",), base_url=server.url, proposer="llm", max_cost=50, llm=llm)
        task, out = workload.write_task(tmp_path), tmp_path / "out"
        result = await run_campaign([task], settings, out, workers=SimulatedWorkers(), reports=False)
    assert 35 < sum(billed) == pytest.approx(result.spend.cost_usd) and sum(billed) <= 50
