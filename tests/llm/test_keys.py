import math

import anyio
import pytest

from kopt.config.llm import AccountSettings, LLMSettings, PerLLMSettings
from kopt.config.settings import Settings
from kopt.engine.pools.llm import describe
from kopt.engine.pools.llm.faults import Fault, Kind
from kopt.engine.pools.llm.keys import KeyPool, Unusable
from kopt.engine.pools.llm.providers import KeySource
from kopt.engine.pools.llm.server import Server
from kopt.errors import InputError
from tests.engine.virtual import run_virtually

TWO = [KeySource("KEYS", ("a", "b"))]


def account(*keys, **limits):
    return KeySource("TEAM", keys, AccountSettings("openai", "TEAM", **limits))


def test_keys_take_turns_within_their_concurrency():
    pool = KeyPool(TWO, LLMSettings(key_concurrency=2))
    sendings = [pool.take(1, 0) for _ in range(4)]
    assert [each.key.secret for each in sendings] == ["a", "b", "a", "b"]
    assert pool.take(1, 0) == math.inf
    pool.give_back(sendings[1], 1)
    assert pool.take(1, 0).key.secret == "b"


def test_an_accounts_keys_share_its_requests_a_minute():
    pool = KeyPool([account("a", "b", requests_per_minute=2)], LLMSettings())
    pool.take(1, 0), pool.take(1, 10)
    assert pool.take(1, 20) == 60
    assert pool.take(1, 60).started == 60
    assert pool.take(1, 61) == 70


def test_tokens_a_minute_count_what_was_really_used():
    pool = KeyPool([KeySource("KEYS", ("a",))], LLMSettings(key_tokens_per_minute=1000))
    first = pool.take(600, 0)
    assert pool.take(600, 1) == 60
    pool.give_back(first, 300)
    assert pool.take(600, 1).started == 1
    assert pool.take(5000, 61).started == 61  # too large for any minute, so it goes alone


def on_a_server(sources, scenario, **settings):
    async def run():
        return await scenario(Server("http://127.0.0.1", sources, LLMSettings(**settings)))

    return run_virtually(run())


def test_an_account_cools_down_together_while_others_go_on():
    async def scenario(server):
        server.finished(await server.turn(1), 0, Fault(Kind.RATE_LIMIT, "", 30))
        during = {(await server.turn(1)).key.secret for _ in range(3)}
        await anyio.sleep(30)
        return during, {(await server.turn(1)).key.secret for _ in range(2)}

    assert on_a_server([account("a", "b"), account("c")], scenario) == ({"c"}, {"a", "b"})


def test_a_parked_key_is_tried_again_later_and_a_revoked_one_never():
    async def scenario(server):
        server.finished(await server.turn(1), 0, Fault(Kind.NO_CREDIT, "empty"))
        server.finished(await server.turn(1), 0, Fault(Kind.REVOKED, "gone"))
        with pytest.raises(Unusable, match=r"key 1 of KEYS is out of credit .* key 2 of KEYS was refused"):
            await server.turn(1)
        await anyio.sleep(601)
        return {(await server.turn(1)).key.secret for _ in range(3)}

    assert on_a_server(TWO, scenario) == {"a"}


def test_a_wait_of_hours_is_no_usable_key():
    async def scenario(server):
        server.finished(await server.turn(1), 0, Fault(Kind.RATE_LIMIT, "", 86_400))
        with pytest.raises(Unusable, match="told to wait"):
            await server.turn(1)

    on_a_server([account("a")], scenario)


def test_an_outage_is_probed_by_one_request_at_a_time_and_all_go_on_after_it():
    sent, done = [], []

    async def scenario(server):
        start = anyio.current_time()

        async def request():
            while True:
                lease = await server.turn(1)
                sent.append(anyio.current_time() - start)
                await anyio.sleep(0.1)
                if sent[-1] >= 300:
                    server.answering(lease)
                    server.finished(lease, 1, None)
                    return done.append(anyio.current_time() - start)
                server.finished(lease, 0, Fault(Kind.TRANSIENT, "down"))

        server.has_answered = True
        async with anyio.create_task_group() as group:
            for _ in range(16):
                group.start_soon(request)

    on_a_server(TWO, scenario)
    assert 10 <= sum(1 < moment < 300 for moment in sent) <= 26
    assert len(done) == 16 and max(done) < 331


@pytest.mark.parametrize(
    ("settings", "environ", "message"),
    [
        ({"model": ("gpt-5",)}, {}, "must be PROVIDER/NAME"),
        ({"model": ("openai/",)}, {}, "must be PROVIDER/NAME"),
        ({"model": ("antropic/x",)}, {}, "Did you mean anthropic"),
        ({"model": ("deepseek/x",)}, {"OPENAI_API_KEY": "k"}, "Set KOPT_API_KEYS or DEEPSEEK_API_KEY"),
        ({"model": ("openai/x",)}, {"KOPT_API_KEYS": "fine,“secret”"}, "Key 2 of KOPT_API_KEYS"),
        ({"model": ("openai/x",), "base_url": "localhost:80/secret"}, {}, "must be an address"),
        ({"model": ("openai/x", "gemini/y")}, {"KOPT_API_KEYS": "secret"}, "more than one server"),
        ({"model": ("command/no-such-program --flag",)}, {}, "no executable program"),
        ({"model": ("command/cat | tee",)}, {}, "no shell"),
        ({"model": ("command/cat 'open",)}, {}, "cannot be read"),
        ({"model": (f"mailbox/{__file__}/box",)}, {}, "not a folder"),
        ({"model": ("vllm/x",), "llm": LLMSettings(accounts=(AccountSettings("vllm", "TEAM"),))}, {}, "TEAM, which"),
        ({"model": ("vllm/x",), "llm": LLMSettings(accounts=(AccountSettings("vllm", "sk-secret"),))}, {}, "not a key"),
        ({"model": ("vllm/x",), "llm": LLMSettings(models={"vllm/x": PerLLMSettings(input_price=1)})}, {}, "both"),
    ],
)
def test_bad_models_and_missing_keys_are_explained(settings, environ, message):
    with pytest.raises(InputError, match=message) as error:
        describe(Settings(**settings), environ)
    assert "secret" not in str(error.value)


def test_each_provider_gets_only_its_own_keys():
    environ = {"KOPT_API_KEYS": " a, b ,,a", "GEMINI_API_KEY": "c"}
    assert "2 key(s) from KOPT_API_KEYS" in describe(Settings(model=("gemini/y",)), environ)[0]
    first, second, third = describe(Settings(model=("openrouter/x/y", "gemini/y", "ollama/z")), environ)
    assert "openrouter.ai" in first and "from KOPT_API_KEYS" in first
    assert "1 key(s) from GEMINI_API_KEY" in second and "no key" in third
