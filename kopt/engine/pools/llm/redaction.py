"""Takes keys out of whatever comes back. Servers echo them in errors, and programs print their environment."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kopt.config.settings import Settings
from kopt.engine.pools.llm.providers import KEYS_VARIABLE, PROVIDERS, split_keys

_MARK = "[key]"
# Anything shorter could be a name in a kernel, which must not be altered.
_SHORTEST_IN_CODE = 8
_FRAGMENT = 12
_MESSAGE_CHARS = 600
_MASKED = re.compile(r"[\w-]*\*{3,}[\w-]+|[\w-]+\*{3,}")


def own_variables(settings: Settings) -> set[str]:
    """The variables that hold secrets for kopt alone."""
    return {KEYS_VARIABLE, "KOPT_BASE_URL", *(account.variable for account in settings.llm.accounts)}


class Redactor:
    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        variables = (own_variables(settings) - {"KOPT_BASE_URL"}) | {each.variable for each in PROVIDERS.values()}
        secrets = {key for variable in variables for key in split_keys(environ.get(variable, ""))}
        secrets |= _secrets_in_url(settings.base_url or "")
        spellings = {each for key in secrets for each in (key, quote(key, safe=""), json.dumps(key)[1:-1])}
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._fragments = {
            key[start : start + _FRAGMENT] for key in secrets for start in range(len(key) - _FRAGMENT + 1)
        }

    def text(self, text: str) -> str:
        for secret in self._secrets:
            if len(secret) >= _SHORTEST_IN_CODE:
                text = text.replace(secret, _MARK)
        return text.encode(errors="replace").decode()

    def message(self, text: str) -> str:
        """One short line, without even parts of keys."""
        text = " ".join(self.text(text)[: 4 * _MESSAGE_CHARS].split())
        for secret in self._secrets:
            text = re.sub(rf"(?<![\w\[]){re.escape(secret)}(?!\w)", _MARK, text)
        words = [_MARK if any(part in word for part in self._fragments) else word for word in text.split(" ")]
        return "".join(filter(str.isprintable, _MASKED.sub(_MARK, " ".join(words))))[:_MESSAGE_CHARS]


def _secrets_in_url(text: str) -> set[str]:
    try:
        url = urlsplit(text)
    except ValueError:
        return set()
    values = {value for _, value in parse_qsl(url.query) if len(value) >= _SHORTEST_IN_CODE}
    return values | ({unquote(url.password)} if url.password else set())
