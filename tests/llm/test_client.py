import json
import threading
import time
from dataclasses import replace
from email.utils import formatdate

import anyio
import pytest

from kopt.bench.server import Answer, LoopbackServer
from kopt.config.llm import LLMSettings, PerLLMSettings
from kopt.config.settings import Settings
from kopt.engine.interfaces import SearchOver
from kopt.engine.log import own_log
from kopt.engine.pools.llm import open_proposer
from kopt.engine.pools.llm.events import documents
from kopt.engine.pools.llm.faults import Kind, from_response
from kopt.errors import Stopped
from kopt.records import Request, Usage
from tests.llm.asking import KEYS, REQUEST, ask, connected, in_turn, raw

pytestmark = pytest.mark.anyio
both_protocols = pytest.mark.parametrize("model", ["openai/mock", "anthropic/mock"])


def data(**document):
    return f"data: {json.dumps(document)}\n\n"


def delta(finish=None, **fields):
    return data(choices=[{"delta": fields, "finish_reason": finish}])


@both_protocols
async def test_text_reasoning_and_tokens_arrive(model):
    reply, [call] = await ask(Answer("line\u2028break 🙂", reasoning="Hmm, well."), model=model)
    assert (reply.text, reply.reasoning, reply.finish, reply.model) == (
        "line\u2028break 🙂",
        "Hmm, well.",
        "stop",
        model,
    )
    assert reply.usage == Usage(5, 0, 6, None)
    assert (call.system, call.prompt, call.model, call.key) == ("Be brief.", "Say hello.", "mock", KEYS[0])
    assert call.body["stream"] is True and call.body["max_tokens"] == 32_000 and "temperature" not in call.body


async def test_anthropic_gets_its_own_headers_and_a_cache_mark_after_the_stable_text():
    _, [call] = await ask("Hi.", model="anthropic/mock", request=Request("Rules.", "Reference\n\n---\n\nTask"))
    stable, rest = call.body["messages"][0]["content"]
    assert (call.path, call.headers["anthropic-version"], call.body["system"]) == (
        "/v1/messages",
        "2023-06-01",
        "Rules.",
    )
    assert "authorization" not in call.headers
    assert "cache_control" in stable and rest == {"type": "text", "text": "Task"}


@both_protocols
@pytest.mark.parametrize(("sent", "read"), [("length", "length"), ("content_filter", "refusal"), ("novel", "stop")])
async def test_how_a_reply_ends_is_kept_and_not_retried(model, sent, read):
    reply, calls = await ask(Answer("Some", finish=sent), model=model)
    assert (reply.finish, len(calls)) == (read, 1)


PASSING_FAULTS = {
    "500": Answer("Oops.", status=500),
    "529": Answer("Overloaded.", status=529),
    "408": Answer("Slow.", status=408),
    "429": Answer("Slow down.", status=429),
    "hang-up": Answer("Half a reply", breaks="hang_up"),
    "error event": Answer("Half a reply", breaks="error"),
    "blank lines": raw("\n\n\n"),
    "html": raw("<html>Gateway</html>"),
    "error in a plain 200": raw('{"error": {"code": 502, "message": "upstream"}}'),
    "no finish": raw(delta(content="Half"), "data: [DONE]\n\n"),
    "finish is error": raw(delta(content="Half"), delta("error")),
    "torn event": raw(delta(content="A"), 'data: {"choices": [{"del\n\n', delta("stop"), "data: [DONE]\n\n"),
    "empty": Answer(""),
    "told to retry": raw("{}", status=400, **{"x-should-retry": "true"}),
}


@both_protocols
@pytest.mark.parametrize("fault", PASSING_FAULTS.values(), ids=PASSING_FAULTS)
async def test_a_passing_fault_is_retried(model, fault):
    reply, calls = await ask(fault, "Whole.", model=model)
    assert (reply.text, reply.finish, len(calls)) == ("Whole.", "stop", 2)


async def test_attempts_are_bounded_and_broken_ones_are_paid_for():
    reply, calls = await ask(Answer("x" * 400, breaks="hang_up"), llm={"attempts": 3})
    assert (reply.finish, reply.text, len(calls)) == ("error", "", 3)
    assert reply.usage.input_tokens == 15 and reply.usage.output_tokens > 100


async def test_under_a_budget_retries_share_one_reservation():
    request = replace(REQUEST, max_tokens=1000)
    async with connected(in_turn(Answer("x" * 3000, breaks="hang_up")), token_budget=10**6) as (mock, proposer):
        most, usage = proposer.worst_case(request), (await proposer.complete(request, "a")).usage
    assert len(mock.calls) > 1
    assert usage.input_tokens + usage.output_tokens <= most.input_tokens + most.output_tokens


async def test_one_deadline_covers_the_request():
    reply, _ = await ask(Answer("Late.", delay_s=600), llm={"deadline_s": 0.05})
    assert reply.finish == "error" and "deadline_s" in reply.error


BODIES = {
    "openai, not streamed": (
        "openai/mock",
        '\n\n{\n "choices": [{"message": {"content": "Hi", "reasoning": "Hm"}, "finish_reason": "stop"}],\n'
        ' "usage": {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}}}',
        Usage(100, 60, 7, (40 * 2 + 60 * 0.5 + 7 * 10) / 1e6),
    ),
    "deepseek, with no [DONE]": (
        "deepseek/mock",
        delta(reasoning_content="Hm")
        + delta(content="Hi")
        + data(
            choices=[{"delta": {}, "finish_reason": "stop"}],
            usage={"prompt_tokens": 100, "completion_tokens": 7, "prompt_cache_hit_tokens": 100},
        ),
        Usage(100, 100, 7, (100 * 0.5 + 7 * 10) / 1e6),
    ),
    "openrouter, with its own cost": (
        "openrouter/mock",
        ": OPENROUTER PROCESSING\r\n\r\n"
        + delta("stop", content="Hi", reasoning="Hm")
        + data(choices=[], usage={"prompt_tokens": 100, "completion_tokens": 7, "cost": 0.25}),
        Usage(100, 0, 7, 0.25),
    ),
    "anthropic, not streamed": (
        "anthropic/mock",
        '{"type": "message", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hi"}], '
        '"stop_reason": "end_turn", "usage": {"input_tokens": 10, "output_tokens": 7, '
        '"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}}',
        Usage(100, 60, 7, (10 * 2 + 60 * 0.5 + 30 * 2.5 + 7 * 10) / 1e6),
    ),
    "no count": ("ollama/mock", delta("stop", content="Hi", reasoning="Hm"), Usage(5, 0, 1, (5 * 2 + 10) / 1e6)),
}


@pytest.mark.parametrize(("model", "body", "usage"), BODIES.values(), ids=BODIES)
async def test_each_providers_counts_become_tokens_and_dollars(model, body, usage):
    price = PerLLMSettings(input_price=2, cached_price=0.5, output_price=10)
    reply, _ = await ask(raw(body), model=model, llm={"models": {model: price}})
    assert (reply.text, reply.reasoning) == ("Hi", "Hm")
    assert reply.usage == replace(usage, cost_usd=pytest.approx(usage.cost_usd))


async def test_a_stream_reads_the_same_wherever_it_is_cut():
    body = ': hi\r\n\r\ndata: {"a":\r\ndata: "é\u2028"}\r\n\r\nevent: x\ndata:{"b": 2}\n\ndata: [DONE]\n\n'.encode()

    async def pieces(size):
        for start in range(0, len(body), size):
            yield body[start : start + size]

    for size in range(1, len(body)):
        assert [each async for each in documents(pieces(size))] == [{"a": "é\u2028"}, {"b": 2}, None]


@pytest.mark.parametrize(
    ("status", "error", "headers", "kind", "wait_s"),
    [
        (429, {"type": "insufficient_quota"}, {}, Kind.NO_CREDIT, None),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, {}, Kind.NO_CREDIT, None),
        (400, {"message": "Your credit balance is too low"}, {}, Kind.NO_CREDIT, None),
        (402, {"message": "Pay"}, {}, Kind.NO_CREDIT, None),
        (402, {"message": "Pay"}, {"retry-after": "2"}, Kind.RATE_LIMIT, 2),
        (429, {"message": "quota, see billing", "details": [{"retryDelay": "7s"}]}, {}, Kind.RATE_LIMIT, 7),
        (429, {"details": [{"quotaId": "RequestsPerDayPerProject"}]}, {}, Kind.NO_CREDIT, None),
        (429, {}, {"retry-after": "9", "retry-after-ms": "250"}, Kind.RATE_LIMIT, 0.25),
        (429, {}, {"retry-after": "soon"}, Kind.RATE_LIMIT, None),
        (429, {}, {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m3s"}, Kind.RATE_LIMIT, 63),
        (400, {"details": [{"reason": "API_KEY_INVALID"}]}, {}, Kind.REVOKED, None),
        (400, {"type": "exceed_context_size_error"}, {}, Kind.OVERFLOW, None),
        (400, {"message": "prompt is too long: 9 tokens"}, {}, Kind.OVERFLOW, None),
        (403, {"message": "Not in your region"}, {}, Kind.FORBIDDEN, None),
        (403, {"message": "Flagged by moderation"}, {}, Kind.REFUSAL, None),
        (500, {}, {"x-should-retry": "false"}, Kind.BAD_REQUEST, None),
    ],
)
def test_errors_are_told_apart(status, error, headers, kind, wait_s):
    for body in ({"error": error}, [{"error": error}]):
        fault = from_response(status, headers, json.dumps(body).encode())
        assert (fault.kind, fault.wait_s) == (kind, wait_s)


def test_retry_after_may_be_a_date():
    fault = from_response(429, {"retry-after": formatdate(time.time() + 7200, usegmt=True)}, b"")
    assert 3600 < fault.wait_s <= 7200


async def test_retry_after_is_obeyed():
    _, calls = await ask(Answer(status=429, headers={"retry-after": "0.2"}), "Hi.")
    assert calls[1].time - calls[0].time >= 0.2


async def test_a_prompt_that_overflows_is_sent_again_short():
    overflow = Answer("This model's maximum context length is 4096 tokens.", status=400)
    reply, calls = await ask(overflow, "Hi.", request=replace(REQUEST, short_prompt="Hello?"))
    assert (reply.text, [call.prompt for call in calls]) == ("Hi.", ["Say hello.", "Hello?"])
    reply, calls = await ask(overflow)
    assert "does not fit" in reply.error and len(calls) == 1


@pytest.mark.parametrize(
    ("complaint", "accepts"),
    [
        ("Unsupported parameter: 'max_tokens'.", lambda body: "max_completion_tokens" in body),
        ("Invalid max_tokens value, the valid range is [1, 8192]", lambda body: body["max_tokens"] == 8192),
        ("Unsupported value: 'temperature'.", lambda body: "temperature" not in body),
        ("Unknown field stream_options", lambda body: "stream_options" not in body),
    ],
)
async def test_what_a_server_turns_down_is_changed_once_for_all_requests(complaint, accepts):
    def respond(call):
        return "Hi." if accepts(call.body) else Answer(complaint, status=400)

    async with connected(respond, llm={"temperature": 0.5}) as (mock, proposer):
        assert [(await proposer.complete(REQUEST, name)).text for name in "ab"] == ["Hi.", "Hi."]
    assert len(mock.calls) == 3


async def test_an_address_without_its_version_is_completed():
    with LoopbackServer(lambda call: "Hi." if call.path == "/v1/messages" else Answer(status=404)) as mock:
        async with open_proposer(Settings(model=("anthropic/m",), base_url=mock.url[:-2]), {}) as proposer:
            assert (await proposer.complete(REQUEST, "a")).text == "Hi."


async def test_an_unknown_model_stops_the_run_and_other_models_take_over():
    def respond(call):
        return "Hi." if call.model == "good" else Answer("No such model.", status=404)

    async with connected(respond) as (_, proposer):
        with pytest.raises(Stopped, match="No such model"):
            await proposer.complete(REQUEST, "a")
    async with connected(respond, model=("openai/bad", "openai/good")) as (_, proposer):
        assert (await proposer.complete(REQUEST, "a")).model == "openai/good"
        assert proposer.llms == ("openai/good",)


async def test_endless_rejections_stop_the_run():
    async with connected(in_turn(Answer("Bad field.", status=422))) as (mock, proposer):
        with pytest.raises(Stopped, match="Bad field"):
            for number in range(100):
                assert (await proposer.complete(REQUEST, str(number))).finish == "error"
    assert len(mock.calls) == 8


@pytest.mark.parametrize("status", [401, 402, 403])
async def test_a_bad_key_is_put_aside_and_costs_no_reply(status):
    async with connected(lambda call: Answer(status=status) if call.key == KEYS[0] else "Hi.", keys=KEYS) as pair:
        mock, proposer = pair
        assert {(await proposer.complete(REQUEST, str(number))).text for number in range(20)} == {"Hi."}
    used = [call.key for call in mock.calls]
    assert used.count(KEYS[0]) == (3 if status == 403 else 1)
    assert used.count(KEYS[1]) == used.count(KEYS[2]) == 10


async def test_with_a_key_revoked_the_full_concurrency_is_reached_and_never_passed():
    sixteen = threading.Barrier(16, timeout=120)

    def respond(call):
        sixteen.wait()
        return "Hi."

    async with (
        connected(respond, keys=KEYS, server={"revoked": KEYS[:1]}) as (mock, proposer),
        anyio.create_task_group() as group,
    ):
        for number in range(48):
            group.start_soon(proposer.complete, REQUEST, str(number))
    assert mock.peak_in_flight == 16 and not sixteen.broken
    assert sum(call.key != KEYS[0] for call in mock.calls) == 48


async def test_no_key_appears_even_when_the_server_echoes_it(tmp_path):
    def respond(call):
        if call.number == 1:
            return Answer(f"key = '{call.key}'", reasoning=call.key)
        return Answer(f"Bad {call.key}, or {call.key[:14]}..., or sk-fi****{call.key[-4:]}", status=401)

    with own_log() as log_file:
        log_file.open(tmp_path / "log")
        async with connected(respond, keys=KEYS[:2]) as (_, proposer):
            reply = await proposer.complete(REQUEST, "a")
            with pytest.raises(Stopped, match="key 2 of KOPT_API_KEYS was refused") as stopped:
                await proposer.complete(REQUEST, "b")
    everything = f"{reply} {stopped.value} {(tmp_path / 'log').read_text()}"
    assert reply.text == "key = '[key]'" and "key_dropped" in everything
    assert "sk-" not in everything and KEYS[0][-4:] not in everything


async def test_a_short_key_leaves_code_alone_but_not_errors():
    reply, _ = await ask("k1 = 0", keys=("k1",))
    assert reply.text == "k1 = 0"
    reply, _ = await ask(Answer("No good: k1", status=400), keys=("k1",))
    assert reply.error == "HTTP 400: No good: [key]"


async def test_an_outage_costs_no_trial():
    outage = [Answer(status=503)] * 10
    reply, calls = await ask(*outage, "Back.", llm={"backoff_s": 0.0001})
    assert (reply.text, len(calls)) == ("Back.", 11)


async def test_a_server_that_is_gone_stops_the_run():
    with LoopbackServer() as mock:
        settings = Settings(model=("vllm/m",), base_url=mock.url, llm=LLMSettings(backoff_s=0.001, outage_s=0.05))
    async with open_proposer(settings, {}) as proposer:
        with pytest.raises(Stopped, match="ConnectError"):
            await proposer.complete(REQUEST, "a")


async def test_a_withdrawn_request_is_not_sent_again():
    async with connected(in_turn(Answer(status=429, headers={"retry-after": "500"}))) as (mock, proposer):

        async def withdraw():
            while not mock.calls:
                await anyio.sleep(0.01)
            proposer.withdraw("a")

        async with anyio.create_task_group() as group:
            group.start_soon(withdraw)
            with pytest.raises(SearchOver):
                await proposer.complete(REQUEST, "a")
    assert len(mock.calls) == 1
