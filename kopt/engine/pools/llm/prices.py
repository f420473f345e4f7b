"""Tokens and what they cost. Prices change too often to ship, so they come from the settings or from the reply."""

from __future__ import annotations

from dataclasses import dataclass

from kopt.engine.pools.llm.providers import LLM
from kopt.records import Request, Usage

_CHARS_A_TOKEN = 4
_FRAMING_TOKENS = 64
_CACHE_WRITE = 1.25  # times the input price, at every provider that counts writes


@dataclass(frozen=True)
class Tokens:
    input: int = 0  # those read from the cache and written to it included
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    cost_usd: float | None = None  # where the provider says it


def estimate(sent: str, received: str) -> Tokens:
    """For replies that come without a count."""
    return Tokens(-(-len(sent) // _CHARS_A_TOKEN), -(-len(received) // _CHARS_A_TOKEN))


def most_input_tokens(request: Request) -> int:
    """A generous count with no tokenizer: two bytes a token, but a token for every digit."""
    text = request.system + request.prompt
    return (len(text.encode(errors="replace")) + sum(map(text.count, "0123456789"))) // 2 + _FRAMING_TOKENS


def priced(tokens: Tokens, llm: LLM) -> Usage:
    prices, cost = llm.settings, tokens.cost_usd
    if cost is None and prices.input_price is not None and prices.output_price is not None:
        read = prices.input_price if prices.cached_price is None else prices.cached_price
        fresh = max(0, tokens.input - tokens.cached - tokens.cache_written)
        cost = (
            fresh * prices.input_price
            + tokens.cached * read
            + tokens.cache_written * _write_price(llm)
            + tokens.output * prices.output_price
        ) / 1e6
    return Usage(tokens.input, tokens.cached, tokens.output, cost)


def most_usage(request: Request, max_tokens: int, llm: LLM) -> Usage:
    count = most_input_tokens(request)
    dearer_to_write = _write_price(llm) > (llm.settings.input_price or 0.0)
    return priced(Tokens(count, max_tokens, cache_written=count if dearer_to_write else 0), llm)


def _write_price(llm: LLM) -> float:
    if llm.settings.cache_write_price is not None:
        return llm.settings.cache_write_price
    return (llm.settings.input_price or 0.0) * _CACHE_WRITE


def total(usages: list[Usage]) -> Usage:
    """What a request's attempts came to. One that was never billed costs nothing, whatever the price."""
    costs = [each.cost_usd for each in usages]
    return Usage(
        sum(each.input_tokens for each in usages),
        sum(each.cached_tokens for each in usages),
        sum(each.output_tokens for each in usages),
        None if None in costs else sum((cost or 0.0 for cost in costs), 0.0),
    )
