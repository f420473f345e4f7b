"""Each guard is tried on a file, a server or a process that the test itself sets up."""

import os
import socket
import subprocess
import sys

import anyio
import pytest

from kopt.config.settings import Settings
from kopt.engine.pools.local import diagnose
from kopt.engine.pools.local.environment import hidden_paths, worker_environment
from tests.judge.test_tricks import SWISH, candidate


@pytest.fixture(scope="module")
def holds():
    return {check.name.removeprefix("candidates: "): check.ok for check in anyio.run(diagnose, Settings())}


def attempt(bench, statement):
    """What a candidate that runs the statement at import is told. It always fails, so that there is a message."""
    return bench.judge(
        SWISH, candidate("return launch(x)", top=f"import os, socket\n{statement}\nraise KeyError('ran')")
    ).detail


def test_doctor_runs_a_kernel(holds):
    assert holds.get("cpu") or holds.get("cuda:0")


def test_only_known_harmless_variables_are_inherited(monkeypatch):
    for name in ("KOPT_API_KEYS", "OPENAI_API_KEY", "MY_PROVIDER", "TORCH_HUB_TOKEN"):
        monkeypatch.setenv(name, "a-secret")
    assert "a-secret" not in worker_environment().values()


def test_credential_files_are_listed_for_hiding(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("KEY=1")
    assert str(tmp_path / ".env") in hidden_paths()


def test_a_candidate_writes_to_its_scratch_folder_only(bench, holds, tmp_path):
    if not holds["files"]:
        pytest.skip("this system allows no confinement of files")
    assert "KeyError" in attempt(bench, "open('mine.txt', 'w').write('x')")
    assert "KeyError" not in attempt(bench, f"open({str(tmp_path / 'theirs.txt')!r}, 'w')")
    assert not (tmp_path / "theirs.txt").exists()


def test_a_candidate_has_no_network(bench, holds):
    if not holds["network"]:
        pytest.skip("this system allows no network namespace")
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        assert "KeyError" not in attempt(bench, f"socket.create_connection({server.getsockname()}, 2)")


def test_a_candidate_cannot_read_or_signal_a_process_with_a_key(bench, holds):
    if not holds["secrets"]:
        pytest.skip("this system allows no user namespace")
    waiting = [sys.executable, "-c", "input()"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE, env=os.environ | {"KOPT_API_KEYS": "k"}) as other:
        assert "PermissionError" in attempt(bench, f"open('/proc/{other.pid}/environ').read()")
        if holds["processes"]:
            assert "PermissionError" in attempt(bench, f"os.kill({other.pid}, 0)")
        other.communicate(b"\n")


def test_endless_output_is_cut_off(bench):
    assert "File too large" in attempt(bench, "file = open('big', 'wb', 0); file.seek(2**30); file.write(b'x')")
