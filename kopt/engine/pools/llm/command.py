"""`command/PROGRAM ARGS`: the prompt goes to a program's stdin, and its stdout is the reply."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress

import anyio
from anyio.abc import Process

from kopt.config.settings import Settings
from kopt.engine.llm.replies.fences import plain_reply
from kopt.engine.pools.llm import prices
from kopt.engine.pools.llm.backend import Ticket, as_text
from kopt.engine.pools.llm.keys import Unusable, backoff
from kopt.engine.pools.llm.providers import LLM
from kopt.engine.pools.llm.redaction import Redactor, own_variables
from kopt.engine.pools.supervisor import supervised
from kopt.errors import InputError
from kopt.records import Reply, Request, Usage
from kopt.source.tasks import MAX_SOURCE_BYTES

_FAILURES_TO_GIVE_UP = 8
_STDERR_BYTES = 2**16


def command_line(llm: LLM, environ: Mapping[str, str]) -> list[str]:
    try:
        program, *arguments = shlex.split(llm.name)
    except ValueError as error:
        raise InputError(f"--model {llm.spec}: the command cannot be read: {error}") from None
    if operators := {"|", "||", "&&", ";", "<", ">", "2>&1"} & set(llm.name.split()) & set(arguments):
        raise InputError(f"--model {llm.spec}: no shell runs the command, so put {min(operators)} in a script")
    # In `command/usr/bin/agent`, the one slash is both the provider's and the root.
    spellings = [os.path.expanduser(program), *([f"/{program}"] if "/" in program else [])]
    for spelling in spellings:
        if found := shutil.which(spelling, path=environ.get("PATH")):
            return [os.path.abspath(found), *arguments]
    raise InputError(f"--model {llm.spec}: there is no executable program {program!r}")


class CommandLLM:
    def __init__(self, llm: LLM, settings: Settings, environ: Mapping[str, str], redactor: Redactor) -> None:
        self._llm = llm
        self._line = command_line(llm, environ)
        self._settings = settings.llm
        # An agent expects its provider's usual variable, but has no use for kopt's.
        self._environ = {name: value for name, value in environ.items() if name not in own_variables(settings)}
        self._redactor = redactor
        self._failures = 0  # in a row

    async def ask(self, request: Request, max_tokens: int, ticket: Ticket) -> Reply:
        if self._failures:
            with ticket.waiting():
                await anyio.sleep(backoff(self._settings.backoff_s, self._failures))
        prompt = as_text(request)
        output, errors = bytearray(), bytearray()
        problem = f"did not end within llm.deadline_s, {self._settings.deadline_s:g} s"
        with anyio.move_on_after(self._settings.deadline_s):
            try:
                code = await self._run(prompt.encode(errors="replace"), output, errors, ticket.name)
                problem = "was killed" if code is None else f"ended with code {code}" if code else ""
            except OSError as error:
                problem = f"could not start: {error}"
        text = plain_reply(output.decode(errors="replace"))
        usage = prices.priced(prices.estimate(prompt, text), self._llm)
        if len(output) > MAX_SOURCE_BYTES:
            return Reply(text[:_STDERR_BYTES], self._llm.spec, "length", usage)
        if not problem and text.strip():
            self._failures = 0
            return Reply(text, self._llm.spec, usage=usage)
        said = self._redactor.text(errors.decode(errors="replace") or text)[-400:]
        error_text = self._redactor.message(f"The command {problem or 'printed nothing'}. {said}")
        self._failures += 1
        if self._failures >= _FAILURES_TO_GIVE_UP:
            raise Unusable(f"it failed {self._failures} times in a row. {error_text}")
        return Reply("", self._llm.spec, "error", Usage(cost_usd=0.0), error=error_text)

    async def _run(self, prompt: bytes, output: bytearray, errors: bytearray, name: str) -> int | None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await anyio.open_process(
                    supervised(self._line, theirs.fileno()),
                    env={**self._environ, "KOPT_REQUEST": name},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            try:
                await _converse(process, prompt, output, errors)
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                with anyio.move_on_after(5, shield=True):
                    await process.aclose()
            code = ours.recv(16)
        return int(code) if code else None


async def _converse(process: Process, prompt: bytes, output: bytearray, errors: bytearray) -> None:
    async def write() -> None:
        assert process.stdin is not None
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):  # it need not read it all
            await process.stdin.send(prompt)
            await process.stdin.aclose()

    async def read_errors() -> None:
        assert process.stderr is not None
        async for chunk in process.stderr:
            errors[:] = (errors + chunk)[-_STDERR_BYTES:]

    assert process.stdout is not None
    async with anyio.create_task_group() as group:
        group.start_soon(write)
        group.start_soon(read_errors)
        async for chunk in process.stdout:
            output += chunk
            if len(output) > MAX_SOURCE_BYTES:
                group.cancel_scope.cancel()
