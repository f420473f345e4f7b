"""Reads `--model PROVIDER/NAME`, and finds each LLM's address and keys."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import SplitResult, urlsplit

from kopt.config.llm import USUAL_MAX_TOKENS, AccountSettings, PerLLMSettings
from kopt.config.settings import Settings
from kopt.errors import InputError

KEYS_VARIABLE = "KOPT_API_KEYS"


@dataclass(frozen=True)
class Provider:
    base_url: str
    variable: str
    needs_key: bool = True
    protocol: Literal["openai", "anthropic"] = "openai"
    max_tokens: int = USUAL_MAX_TOKENS
    parallel_variable: str = ""  # where it serves one request at a time, unless this says more


PROVIDERS = {
    "deepseek": Provider("https://api.deepseek.com", "DEEPSEEK_API_KEY", max_tokens=64_000),
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", protocol="anthropic"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "vllm": Provider("http://localhost:8000/v1", "VLLM_API_KEY", needs_key=False),
    "llamacpp": Provider("http://127.0.0.1:8080/v1", "LLAMA_API_KEY", needs_key=False),
    "ollama": Provider(
        "http://localhost:11434/v1", "OLLAMA_API_KEY", needs_key=False, parallel_variable="OLLAMA_NUM_PARALLEL"
    ),
}
_NAMES = (*PROVIDERS, "command", "mailbox")
_ALIASES = {"llama.cpp": "llamacpp", "llama-cpp": "llamacpp", "llama_cpp": "llamacpp", "google": "gemini"}


@dataclass(frozen=True)
class LLM:
    spec: str
    provider: str
    name: str
    settings: PerLLMSettings
    url: SplitResult | None = None  # None for a command or a mailbox

    @property
    def address(self) -> str:
        """The URL without what may be secret in it."""
        return f"{self.url.scheme}://{self.url.netloc.rpartition('@')[2]}{self.url.path}" if self.url else ""

    @property
    def usual_max_tokens(self) -> int:
        return PROVIDERS[self.provider].max_tokens if self.url else USUAL_MAX_TOKENS

    def concurrency(self, environ: Mapping[str, str]) -> int | None:
        """Its own limit on requests in flight. More would lie in the server's queue until they timed out."""
        variable = PROVIDERS[self.provider].parallel_variable if self.url else ""
        if self.settings.concurrency or not variable:
            return self.settings.concurrency
        return max(1, int(parallel)) if (parallel := environ.get(variable, "")).isdecimal() else 1

    @property
    def is_at_home(self) -> bool:
        """Whether it is at its provider's own address."""
        return self.address == PROVIDERS[self.provider].base_url


@dataclass(frozen=True)
class KeySource:
    variable: str
    keys: tuple[str, ...]
    account: AccountSettings | None = None


def read_llms(settings: Settings) -> list[LLM]:
    if not settings.model:
        raise InputError("There is no LLM. Pass --model PROVIDER/NAME, or set KOPT_MODEL.")
    for account in settings.llm.accounts:
        if _provider_name(account.provider, "llm.accounts") not in PROVIDERS:
            raise InputError(f"llm.accounts: {account.provider} takes no keys")
    return [_read_llm(spec, settings) for spec in dict.fromkeys(settings.model)]


def _read_llm(spec: str, settings: Settings) -> LLM:
    prefix, slash, name = spec.partition("/")
    if not slash or not name.strip():
        raise InputError(f"--model must be PROVIDER/NAME, not {spec!r}. The providers are {', '.join(_NAMES)}.")
    provider = _provider_name(prefix, f"--model {spec}")
    own = settings.llm.models.get(spec, PerLLMSettings())
    if (own.input_price is None) != (own.output_price is None):
        raise InputError(f'llm.models."{spec}" needs both input_price and output_price, or neither')
    if provider not in PROVIDERS:
        return LLM(spec, provider, name, own)
    url = _read_url(own.base_url or settings.base_url or PROVIDERS[provider].base_url)
    if own.base_url and ("@" in url.netloc or url.query):
        raise InputError(f'llm.models."{spec}".base_url is saved with the campaign, so it takes no password or query')
    return LLM(spec, provider, name.strip(), own, url)


def _provider_name(spelled: str, place: str) -> str:
    name = spelled.strip().lower()
    name = _ALIASES.get(name, name)
    if name in _NAMES:
        return name
    near = difflib.get_close_matches(name, _NAMES, n=1, cutoff=0.7)
    hint = f"Did you mean {near[0]}?" if near else "For any other compatible server, use openai/NAME with --base-url."
    raise InputError(f"{place}: unknown provider {spelled!r}. The providers are {', '.join(_NAMES)}. {hint}")


def _read_url(text: str) -> SplitResult:
    try:
        url = urlsplit(text.strip())
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or re.search(r"[\x00-\x20\x7f]", text.strip()):
        raise InputError("--base-url must be an address such as http://127.0.0.1:8080/v1")
    return url._replace(path=re.sub(r"(/chat/completions|/messages|/responses)?/*$", "", url.path), fragment="")


def find_keys(llm: LLM, llms: Sequence[LLM], settings: Settings, environ: Mapping[str, str]) -> list[KeySource]:
    """Empty for a server that is to be asked without a key."""
    if accounts := _accounts(llm, settings):
        return [_account_keys(account, environ) for account in accounts]
    provider = PROVIDERS[llm.provider]
    shared, own = _read_keys(KEYS_VARIABLE, environ), _read_keys(provider.variable, environ)
    needs_key = provider.needs_key and llm.is_at_home
    others = [each for each in llms if each.url and not _accounts(each, settings)]
    if shared and len({each.url.netloc for each in others if each.url}) > 1:
        # One list must not go to two hosts: it is for the one that has no keys of its own.
        wanting = [each for each in others if not _read_keys(PROVIDERS[each.provider].variable, environ)]
        wanting = [each for each in wanting if PROVIDERS[each.provider].needs_key and each.is_at_home] or wanting
        if len({each.url.netloc for each in wanting if each.url}) > 1:
            raise InputError(
                f"{KEYS_VARIABLE} would go to more than one server. Give each provider its own variable: "
                + ", ".join(dict.fromkeys(PROVIDERS[each.provider].variable for each in wanting))
            )
        shared = shared if llm in wanting else ()
    if shared or own:
        return [KeySource(KEYS_VARIABLE, shared) if shared else KeySource(provider.variable, own)]
    if needs_key:
        raise InputError(f"{llm.spec} needs a key. Set {KEYS_VARIABLE} or {provider.variable}.")
    return []


def _accounts(llm: LLM, settings: Settings) -> list[AccountSettings]:
    return [each for each in settings.llm.accounts if _provider_name(each.provider, "llm.accounts") == llm.provider]


def _account_keys(account: AccountSettings, environ: Mapping[str, str]) -> KeySource:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", account.variable):
        raise InputError("llm.accounts: `variable` is the name of an environment variable, in capitals, and not a key")
    if keys := _read_keys(account.variable, environ):
        return KeySource(account.variable, keys, account)
    raise InputError(f"llm.accounts names the variable {account.variable}, which holds no key")


def split_keys(text: str) -> tuple[str, ...]:
    parts = (part.strip("\"'") for part in re.split(r"[,\s]+", text))
    return tuple(dict.fromkeys(part for part in parts if part))


def _read_keys(variable: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    keys = split_keys(environ.get(variable, ""))
    for number, key in enumerate(keys, 1):
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"Key {number} of {variable} holds a character that no key has. Paste it again.")
    return keys
