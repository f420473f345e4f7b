import re
from pathlib import Path

import pytest

from kopt.config.load import all_keys, load_settings
from kopt.errors import InputError


def load(tmp_path, text, given=None, environ=None):
    path = tmp_path / "kopt.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(given, path, environ=environ or {}, as_flags=True)


def test_flags_beat_the_environment_which_beats_the_file(tmp_path):
    text = 'seed = 1\ntrials = 1\nmodel = "a/file"\nthreads = 1\n[search]\npopulation = 7\ngenerations = 3'
    environ = {"KOPT_SEED": "2", "KOPT_TRIALS": "2", "KOPT_MODEL": "a/x, b/y", "KOPT_THREADS": ""}
    settings = load(tmp_path, text, {"seed": 0, "trials": None, "search.generations": 4}, environ)
    assert (settings.seed, settings.trials, settings.threads, settings.model) == (0, 2, 1, ("a/x", "b/y"))
    assert (settings.search.population, settings.search.generations) == (7, 4)


TEXT = '# 设置\r\ntime-limit\t= 30\r\ndevice = 0\r\nprecision = "TF32"\r\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_files_as_people_save_them(tmp_path, encoding):
    settings = load(tmp_path, TEXT.encode(encoding))
    assert (settings.time_limit, settings.device, settings.precision) == (30, ("0",), "tf32")


def test_paths_are_relative_to_the_file(tmp_path):
    for name in ("b.py", "a.py"):
        (tmp_path / name).touch()
    settings = load(tmp_path, 'tasks = ["*.py", "more"]\nout = "results"')
    assert settings.tasks == tuple(str(tmp_path / name) for name in ("a.py", "b.py", "more"))
    assert settings.out == str(tmp_path / "results")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nconcurency = 4", "line 2: unknown setting 'concurency'; did you mean 'concurrency'?"),
        ("[search]\n\npopulaton = 4", "line 3: unknown setting 'search.populaton'; did you mean 'population'?"),
        ("population = 4", "did you mean 'population', which belongs in [search]?"),
        ("[search]\ntrials = 4", "'trials', which belongs at the top"),
        ("\n[serch]\npopulation = 4", "line 2: unknown setting 'serch'; did you mean 'search'?"),
        ("\nconcurrency = 0", "line 2: concurrency must be a whole number >= 1, not 0"),
        ("trials = 2.5", "trials must be a whole number, not 2.5"),
        ("trials = true", "trials must be a whole number, not True"),
        ("max_cost = inf", "must be a finite number"),
        ("time_limit = nan", "time_limit must be a number"),
        ("mode = 'test'", "mode must be one of eval, train, not 'test'"),
        ("search = 3", "search must be a table"),
        ("time_limit = 1\ntime-limit = 2", "given twice"),
        ("seed = 1\nstrategy = de", "line 2, column 12); text needs quotes"),
        ("out = 'caf\xe9'".encode("latin-1"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause_and_the_line(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, text)


def test_a_key_in_the_file_is_refused_without_being_shown(tmp_path):
    with pytest.raises(InputError, match="KOPT_API_KEYS") as caught:
        load(tmp_path, 'api_key = "sk-secret"')
    assert "sk-secret" not in str(caught.value)


def test_a_bad_flag_or_variable_is_named(tmp_path):
    with pytest.raises(InputError, match=r"^--time-limit must be a number >= 0"):
        load(tmp_path, "", {"time_limit": -1.0})
    with pytest.raises(InputError, match=r"^KOPT_THREADS must be a whole number, not 'many'"):
        load(tmp_path, "", environ={"KOPT_THREADS": "many"})
    with pytest.raises(InputError, match="cannot read the settings"):
        load_settings({}, tmp_path / "absent.toml")


def test_the_manual_names_every_setting():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert [key for key in all_keys() if not re.search(rf"[`\[.\n]{key[-1]}\b", manual)] == []
