import re
import tomllib
from pathlib import Path

import msgspec

from kopt.config.search import DEFAULT_RULES, SearchSettings
from kopt.engine.search import strategies
from tests.search.harness import Script, scripted

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "strategies.md").read_text()


def test_every_setting_is_listed_with_its_default():
    table = PAGE[PAGE.index("## Settings") :]
    for name, default in msgspec.structs.asdict(SearchSettings()).items():
        assert (f"| `{name}` | {default} |" if isinstance(default, int | float) else f"`{name}`") in table
    assert all(f"`{rule}`" in PAGE for rule in DEFAULT_RULES.values())


def test_the_example_settings_load():
    table = tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)))["search"]
    assert msgspec.convert(table, SearchSettings).rule_for("block_tiling", "NVIDIA H100") == ""


def test_the_example_strategy_runs(tmp_path, monkeypatch):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)[-1], names)
    monkeypatch.setattr(strategies, "get", names.get)
    assert scripted(tmp_path, "twice", Script()).keys == ["rescue/1", "rescue/2", "seed/1"]
