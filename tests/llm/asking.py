"""Opens the real client on a loopback server, with an environment of the test's own."""

from contextlib import asynccontextmanager

from kopt.bench.server import Answer, LoopbackServer
from kopt.config.llm import LLMSettings
from kopt.config.settings import Settings
from kopt.engine.pools.llm import open_proposer
from kopt.records import Request

REQUEST = Request("Be brief.", "Say hello.")
KEYS = ("sk-first-0123456789abcdef", "sk-second-fedcba9876543210", "sk-third-00112233445566")


def in_turn(*answers):
    """Gives these answers, and the last one from then on."""
    return lambda call: answers[min(call.number, len(answers)) - 1]


def raw(*chunks, status=200, **headers):
    return Answer(chunks=tuple(chunk.encode() for chunk in chunks), status=status, headers=headers)


@asynccontextmanager
async def connected(respond, *, model="openai/mock", keys=KEYS[:1], llm=None, server=None, environ=None, **settings):
    with LoopbackServer(respond, **(server or {})) as mock:
        settings = Settings(
            model=(model,) if isinstance(model, str) else model,
            base_url=mock.url,
            llm=LLMSettings(**{"backoff_s": 0.001, **(llm or {})}),
            **settings,
        )
        async with open_proposer(settings, {"KOPT_API_KEYS": ",".join(keys), **(environ or {})}) as proposer:
            yield mock, proposer


async def ask(*answers, request=REQUEST, **options):
    async with connected(in_turn(*answers), **options) as (mock, proposer):
        return await proposer.complete(request, "task/1"), mock.calls
