"""The library's folder: shared, bounded, and proof against damage."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kopt.records import Key
from kopt.store import library as module
from kopt.store.library import Library, code_digest
from tests.export.samples import AUDIT, bundle

FIRST = bundle()


def entry(computation="", *, latency_ms=0.5, target="cpu", **fields):
    variant = replace(FIRST.variants[0], source=f"MARK = {latency_ms}\n")
    key = Key(computation, "signature", target)
    return replace(FIRST, key=key, variants=(variant,), audit=replace(AUDIT, latency_ms=latency_ms), **fields)


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Library(tmp_path / "library")


def test_a_faster_entry_stays_until_it_is_met_and_beaten(library):
    fast, slow = entry(latency_ms=0.1), entry(latency_ms=0.4)
    assert [library.keep(each) for each in (slow, fast, slow)] == [True, True, False]
    library.keep(slow, outrun=code_digest(slow))
    assert library.find(fast.key) == fast
    library.keep(slow, outrun=code_digest(fast))
    assert library.find(fast.key) == slow


def test_similar_entries_come_by_likeness_on_this_kind_of_device(library):
    layer = {"linear": 2, "gelu": 1, "layer_norm": 1, "add": 1}
    entries = [
        replace(entry("ours", operations={}), key=Key("ours", "other sizes", "cpu")),
        entry("deeper", operations={name: 12 * calls for name, calls in layer.items()}),
        entry("with dropout", operations=layer | {"dropout": 1}),
        entry("unlike", operations={"conv2d": 3, "add": 1}),
        entry("on a GPU", operations=layer, target="sm_90"),
        entry("an operator", operations=layer, kind="operator"),
        entry("ours", operations=layer),
    ]
    for each in entries:
        library.keep(each)
    assert library.similar(entries[-1].key, "module", layer) == entries[:3]


def test_a_damaged_entry_costs_only_itself(library):
    broken, sound = entry("broken", latency_ms=0.1), entry("sound")
    library.keep(broken)
    library.keep(sound)
    (library.folder / broken.key.digest / "bundle.json").write_text("{")
    assert library.find(broken.key) is None
    assert library.similar(FIRST.key, "module", FIRST.operations) == [sound]
    library.keep(entry("broken"))
    assert library.find(broken.key) == entry("broken")


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_BYTES"])
def test_the_least_recently_used_go_first_and_nothing_foreign_goes(library, monkeypatch, limit):
    entries = [entry(name) for name in "abcd"]
    for age, each in enumerate(entries[:3]):
        library.keep(each)
        for path in (library.folder / each.key.digest).iterdir():
            os.utime(path, (age, age))
    size = sum(path.stat().st_size for path in library.folder.glob("*/*"))
    monkeypatch.setattr(module, limit, {"MAX_ENTRIES": 3, "MAX_BYTES": size}[limit])
    foreign = [library.folder / "notes", library.folder.with_name("format-99")]
    leftover = library.folder / ".killed.kopt-partial"
    for folder in (*foreign, leftover):
        folder.mkdir()
        os.utime(folder, (0, 0))
    library.mark_used(entries[0].key)
    library.keep(entries[3])
    assert [bool(library.find(each.key)) for each in entries] == [True, False, True, True]
    assert [folder.exists() for folder in (*foreign, leftover)] == [True, True, False]


def test_runs_that_share_it_see_whole_entries_or_none(library):
    def run(number):
        for step in range(15):
            library.keep(entry("shared", latency_ms=1 / (1 + number + 4 * step)))
            if found := library.find(entry("shared").key):
                assert found == entry("shared", latency_ms=found.audit.latency_ms)
        library.keep(entry(f"own {number}"))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(4)))
    assert len(library.similar(FIRST.key, "module", FIRST.operations)) == len(list(library.folder.iterdir())) == 5
