"""`mailbox/DIR`: a request is a file NAME.prompt.md, and its answer is the file NAME.reply.md beside it."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path
from urllib.parse import quote

import anyio

from kopt.config.llm import LLMSettings
from kopt.engine.interfaces import Unanswered
from kopt.engine.llm.replies.fences import plain_reply
from kopt.engine.pools.llm import prices
from kopt.engine.pools.llm.backend import Ticket, as_text
from kopt.engine.pools.llm.providers import LLM
from kopt.errors import InputError
from kopt.records import Reply, Request, digest
from kopt.source.tasks import MAX_SOURCE_BYTES
from kopt.store import write_atomically

POLL_S = 0.2
# How long a reply must stay as it is before it counts as written: by whether its end shows that it has one.
SETTLE_S = {"closed": 0.5, "plain": 5.0, "open": 60.0}
# Once a request has waited in vain, later tasks wait only long enough to write all their prompts.
QUIET_DEADLINE_S = 2.0
_EXTENSIONS = ("md", "txt", "py", "md.txt")  # some editors add .txt to any name
_REPLY_SUFFIXES = tuple(f".reply.{each}" for extension in _EXTENSIONS for each in (extension, extension.upper()))
_LONGEST_STEM = 200


def folder_of(llm: LLM) -> Path:
    folder = Path(llm.name).expanduser().absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--model {llm.spec}: {nearest} is not a folder that can be written to")
    return folder


def stem_of(name: str) -> str:
    """`softmax/seed/1` is `softmax.seed.1`. Different names never share a stem."""
    stem = ".".join(quote(part, safe="", errors="replace").replace(".", "%2E") for part in name.split("/"))
    return stem if len(stem) <= _LONGEST_STEM else f"{stem[: _LONGEST_STEM - 25]}-{digest(name)}"


class MailboxLLM:
    def __init__(self, llm: LLM, settings: LLMSettings) -> None:
        self._llm = llm
        self._folder = folder_of(llm)
        self._deadline_s = settings.deadline_s
        self._last_reply = anyio.current_time()
        self._is_quiet = False

    async def ask(self, request: Request, max_tokens: int, ticket: Ticket) -> Reply:
        stem, prompt = stem_of(ticket.name), as_text(request)
        write_atomically(self._folder / f"{stem}.prompt.md", prompt, durable=False)
        with ticket.waiting():
            text = await self._await_reply(stem)
        self._last_reply, self._is_quiet = anyio.current_time(), False
        usage = prices.priced(prices.estimate(prompt, text), self._llm)
        return Reply(text, self._llm.spec, "length" if _ending(text) == "open" else "stop", usage)

    @property
    def _patience_s(self) -> float:
        return min(self._deadline_s, QUIET_DEADLINE_S) if self._is_quiet else self._deadline_s

    async def _await_reply(self, stem: str) -> str:
        asked = since = anyio.current_time()
        seen = ""
        while True:
            now, text = anyio.current_time(), self._read(stem)
            if text != seen:
                seen, since = text, now
            elif text.strip():
                if now - since >= SETTLE_S[_ending(text)]:
                    return text
            elif now - max(asked, self._last_reply) >= self._patience_s:
                self._is_quiet = True
                raise Unanswered(
                    f"{self._llm.spec}: no reply came in {self._deadline_s:g} s. Answer each NAME.prompt.md in "
                    f"{self._folder} with a NAME.reply.md, then run the same command again."
                )
            await anyio.sleep(POLL_S)

    def _read(self, stem: str) -> str:
        for suffix in _REPLY_SUFFIXES:
            path = self._folder / f"{stem}{suffix}"
            try:
                if path.is_file():
                    with path.open("rb") as file:
                        return _decode(file.read(MAX_SOURCE_BYTES + 1))
            except OSError:  # it is being replaced, or copied with its permissions yet to come
                continue
        return ""


def _decode(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _ending(text: str) -> str:
    answer = plain_reply(text).rpartition("</think>")[2]
    fences = len(re.findall(r"^[^`\n]*```[^`\n]*$", answer, re.MULTILINE))
    if fences % 2 or answer.lstrip().startswith("<think>"):
        return "open"
    is_object = answer.lstrip().startswith("{") and answer.rstrip().endswith("}")
    return "closed" if fences or is_object else "plain"
