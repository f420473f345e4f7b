"""Running `kopt` as a process, and watching it from outside."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE_S = 500


@contextmanager
def running(*arguments, module="kopt"):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KOPT_")}
    environment["KOPT_LIBRARY"] = "off"
    command = [sys.executable, "-m", module, "run", "--json", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process=None):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert process is None or process.poll() is None, "the run ended too soon"
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def events(out, name):
    """The whole lines of kopt.log for this event."""
    with suppress(FileNotFoundError):
        lines = (out / "kopt.log").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == name]
    return []


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
