"""The client against a real llama.cpp server. `. .ci/llama.sh` installs it and sets the variables."""

import os
import socket
import subprocess
import time
from contextlib import suppress

import anyio
import httpx
import pytest

from kopt.config.llm import LLMSettings
from kopt.config.settings import Settings
from kopt.engine.pools.llm import open_proposer
from kopt.errors import Stopped
from kopt.records import Request

PROGRAM, MODEL = (os.environ.get(f"KOPT_TEST_LLAMA_{name}") for name in ("SERVER", "MODEL"))
KEYS = ("first-local-key", "second-local-key")
QUESTION = Request("Answer in one short sentence.", "What is the capital of France?", max_tokens=24)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.anyio,
    pytest.mark.skipif(not (PROGRAM and MODEL), reason="needs llama.cpp: source .ci/llama.sh"),
    pytest.mark.parametrize("provider", ["llamacpp", "anthropic"]),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("llama") / "log"
    options = f"--host 127.0.0.1 --port {port} --api-key {','.join(KEYS)} --offline -c 1024 -np 2 -t 1"
    with log.open("w") as output:
        server = subprocess.Popen([PROGRAM, "-m", MODEL, *options.split()], stdout=output, stderr=output)
    try:
        while True:
            assert server.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()  # it can ignore SIGTERM
        server.wait()


def connect(provider, url, *keys):
    settings = Settings(model=(f"{provider}/smollm2",), base_url=url, llm=LLMSettings(temperature=0, key_concurrency=1))
    return open_proposer(settings, {"KOPT_API_KEYS": ",".join(keys)})


async def test_two_keys_answer_at_once_beside_a_revoked_one(provider, url):
    replies = []

    async def ask(name):
        replies.append(await proposer.complete(QUESTION, name))

    async with connect(provider, url, "revoked-local-key", *KEYS) as proposer, anyio.create_task_group() as group:
        for name in "abc":
            group.start_soon(ask, name)
    assert [(reply.finish, "Paris" in reply.text) for reply in replies] == [("stop", True)] * 3
    for usage in (reply.usage for reply in replies):
        assert 20 < usage.input_tokens <= proposer.worst_case(QUESTION).input_tokens
        assert 0 < usage.output_tokens <= 24
    assert any(reply.usage.cached_tokens for reply in replies)


@pytest.mark.parametrize("key", KEYS)
async def test_either_key_works_and_a_cut_off_reply_says_so(provider, url, key):
    async with connect(provider, url, key) as proposer:
        reply = await proposer.complete(Request("", "Write a long story.", max_tokens=4), "a")
    assert (reply.finish, reply.usage.output_tokens) == ("length", 4)


async def test_a_prompt_that_overflows_the_context_is_sent_again_short(provider, url):
    request = Request(QUESTION.system, "word " * 2000, short_prompt=QUESTION.prompt, max_tokens=24)
    async with connect(provider, url, *KEYS) as proposer:
        assert "Paris" in (await proposer.complete(request, "a")).text


async def test_a_wrong_key_stops_the_run(provider, url):
    async with connect(provider, url, "revoked-local-key") as proposer:
        with pytest.raises(Stopped, match="was refused"):
            await proposer.complete(QUESTION, "a")
