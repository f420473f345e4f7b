"""The interpreters and folders that other people's machines have."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kopt.engine.pools.local.environment import hidden_paths

ROOT = Path(__file__).parents[2]


def test_a_virtual_environment_named_dot_env_is_not_hidden_from_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / ".env").symlink_to(sys.prefix)
    (tmp_path / "home/.env").mkdir(parents=True)
    assert [path for path in hidden_paths() if ".env" in path] == [str(tmp_path / "home/.env")]


def test_untested_releases_do_not_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "torch")
    assert list(torch.specifier.filter(["2.10.0", "2.11.0", "2.13.1", "2.14.0"])) == ["2.11.0", "2.13.1"]
    assert list(SpecifierSet(project["requires-python"]).filter(["3.10", "3.11", "3.12.9", "3.13"])) == [
        "3.11",
        "3.12.9",
    ]


def set_up(folder, interpreters):
    """Run a copy of the script, with only these stand-ins for Python on the PATH."""
    for name in ("scripts", "bin"):
        (folder / name).mkdir()
    shutil.copy(ROOT / "scripts/setup", folder / "scripts")
    (folder / "pyproject.toml").touch()
    for tool in ("dirname", "cp", "mkdir", "ln"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    for name, (minor, has_venv) in interpreters.items():
        script = folder / "bin" / name
        script.write_text(f"""#!/bin/sh
case "$2" in
  *version_info*) exec {sys.executable} -S -c "import sys; sys.version_info = (3, {minor}); $2" ;;
  *ensurepip*) exit {int(not has_venv)} ;;
  venv) mkdir -p .venv/bin; ln -s {shutil.which("true")} .venv/bin/pip ;;
esac
""")
        script.chmod(0o755)
    command = [shutil.which("bash"), folder / "scripts/setup"]
    return subprocess.run(command, env={"PATH": str(folder / "bin")}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("interpreters", "code", "said"),
    [
        ({"python3": (15, True), "python3.12": (12, False), "python3.11": (11, True)}, 0, "with python3.11"),
        ({"python3": (15, True)}, 2, "needs Python 3.11 or 3.12"),
        ({"python3": (12, False)}, 2, "python3-venv"),
    ],
)
def test_the_set_up_finds_a_tested_python_or_says_what_to_install(tmp_path, interpreters, code, said):
    done = set_up(tmp_path, interpreters)
    assert (done.returncode, said in done.stderr) == (code, True), done.stderr
