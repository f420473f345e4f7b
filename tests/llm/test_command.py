import os
import shlex
import signal
import subprocess
import sys
import time

import anyio
import psutil
import pytest

from kopt.config.llm import LLMSettings
from kopt.config.settings import Settings
from kopt.engine.pools.llm import open_proposer
from kopt.errors import Stopped
from kopt.records import Request
from tests.llm.asking import KEYS, REQUEST

pytestmark = pytest.mark.anyio


def settings_for(*words, **llm):
    return Settings(model=(f"command/{shlex.join(words)}",), llm=LLMSettings(backoff_s=0.0001, **llm))


async def run(*words, request=REQUEST, environ=None, **llm):
    async with open_proposer(settings_for(*words, **llm), {"PATH": os.environ["PATH"], **(environ or {})}) as proposer:
        return await proposer.complete(request, "task/seed/1")


def leaves_a_child(pid_file, then):
    return "sh", "-c", f'sleep 600 & echo $! > "$0.part"; mv "$0.part" "$0"; {then}', str(pid_file)


def wait_until_gone(pid_file):
    deadline = time.monotonic() + 60
    while True:
        try:
            if psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        assert time.monotonic() < deadline
        time.sleep(0.02)


async def test_the_prompt_goes_to_stdin_and_no_shell_reads_it():
    request = Request("$(echo no)", "é" * 200_000)
    assert (await run("cat", request=request)).text == f"$(echo no)\n\n{request.prompt}\n"
    assert (await run("echo", "$HOME;", "*", request=request)).text == "$HOME; *\n"


async def test_the_command_gets_its_providers_key_but_not_kopts_and_neither_comes_back():
    text = (await run("env", environ={"KOPT_API_KEYS": KEYS[0], "ANTHROPIC_API_KEY": KEYS[1]})).text
    assert "ANTHROPIC_API_KEY=[key]" in text and "KOPT_REQUEST=task/seed/1" in text
    assert "KOPT_API_KEYS" not in text


async def test_a_failure_is_reported_and_endless_ones_stop_the_run():
    async with open_proposer(settings_for("sh", "-c", "echo Log in first. >&2; exit 3")) as proposer:
        assert (await proposer.complete(REQUEST, "a")).error == "The command ended with code 3. Log in first."
        with pytest.raises(Stopped, match="Log in first"):
            for number in range(10):
                await proposer.complete(REQUEST, str(number))


async def test_endless_output_and_endless_waiting_are_cut():
    assert (await run("yes")).finish == "length"
    assert "deadline_s" in (await run("sleep", "600", deadline_s=0.1)).error


async def test_children_die_when_the_command_ends(tmp_path):
    assert (await run(*leaves_a_child(tmp_path / "pid", "echo done"))).text == "done\n"
    wait_until_gone(tmp_path / "pid")


async def test_children_die_when_the_request_is_cancelled(tmp_path):
    async with anyio.create_task_group() as group:
        group.start_soon(run, *leaves_a_child(tmp_path / "pid", "wait"))
        while not (tmp_path / "pid").exists():
            await anyio.sleep(0.02)
        group.cancel_scope.cancel()
    wait_until_gone(tmp_path / "pid")


def test_children_die_when_kopt_is_killed(tmp_path):
    script = "import anyio, sys; from tests.llm.test_command import run; anyio.run(run, *sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", script, *leaves_a_child(tmp_path / "pid", "wait")]) as engine:
        while not (tmp_path / "pid").exists():
            assert engine.poll() is None
            time.sleep(0.02)
        engine.send_signal(signal.SIGKILL)
    wait_until_gone(tmp_path / "pid")
