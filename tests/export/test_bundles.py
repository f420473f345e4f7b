"""Keys, and bundles as folders of text."""

import json
from dataclasses import replace

import pytest

from kopt.errors import InputError
from kopt.export.bundles import key_of
from kopt.export.operator_file import best_operator
from kopt.records import Device, TensorSpec
from kopt.store.bundles import load_bundles, save_bundle
from tests.export.samples import INFO, ORIGINAL, ROWS, TASK, WINNER, bundle


def test_a_key_is_blind_to_paths_comments_and_timings():
    reworded = ORIGINAL.replace("Doubles", "Twice").replace("x * SCALE", "(x*SCALE)  # why").replace("randn", "rand")
    moved = replace(TASK, name="other", path="/elsewhere/other.py", source=reworded)
    machine = Device("cpu", "Another processor", arch="avx512", torch_version="9")
    assert key_of(moved, replace(INFO, device=machine, baselines_ms={"eager": 9.0})) == key_of(TASK, INFO)


def test_a_key_tells_apart_all_that_a_winner_depends_on(tmp_path):
    tasks = [TASK, replace(TASK, precision="bf16"), replace(TASK, source=ORIGINAL.replace("SCALE = 2", "SCALE = 3"))]
    tasks.append(replace(TASK, source=f"{ORIGINAL}\ndef get_init_inputs():\n    return [1]\n"))
    infos = [
        replace(INFO, mode="eval"),
        replace(INFO, workload=ROWS),
        replace(INFO, inputs=(replace(INFO.inputs[0], dtype="float16"),)),
        replace(INFO, state=(TensorSpec("weight", "float32", (8,), (1,)),)),
        *(replace(INFO, device=Device("cuda", "GPU", arch=arch)) for arch in ("sm_80", "sm_90")),
    ]
    keys = [key_of(task, INFO) for task in tasks] + [key_of(TASK, info) for info in infos]
    for value in (2, 3):
        (tmp_path / "scale.py").write_text(f"SCALE = {value}")
        source = ORIGINAL.replace("SCALE = 2", "from scale import SCALE")
        keys.append(key_of(replace(TASK, path=str(tmp_path / "double.py"), source=source), INFO))
    assert len({key.digest for key in keys}) == len(keys)


def test_a_traced_graph_is_the_witness_where_there_is_one():
    traced = replace(INFO, computation="graph")
    assert key_of(replace(TASK, source=ORIGINAL.replace("SCALE", "TWO")), traced) == key_of(TASK, traced)
    assert key_of(TASK, replace(INFO, computation="another")) != key_of(TASK, traced)


def test_a_folder_holds_several_bundles_and_neither_paths_nor_the_task(tmp_path):
    first = bundle(info=replace(INFO, warnings=(f"{TASK.path} is odd",)))
    second = bundle(info=replace(INFO, workload=ROWS))
    for each in (bundle(WINNER.replace("'BLOCK':32", "'BLOCK':16")), first, second):
        save_bundle(each, tmp_path)
    (tmp_path / "README.md").write_text("Ours.")
    loaded = load_bundles(tmp_path)
    assert loaded == {first.key: first, second.key: second}
    assert best_operator(loaded[first.key], TASK) == best_operator(first, TASK)
    texts = [path.read_text() for path in tmp_path.glob("*/*")]
    assert len(texts) == 4
    assert not [text for text in texts if "/home" in text or "class Model(" in text]


def test_a_checkout_may_change_line_ends_and_layout(tmp_path):
    home = save_bundle(bundle(), tmp_path)
    record = json.loads((home / "bundle.json").read_text())
    (home / "bundle.json").write_text(json.dumps(record, indent=4, sort_keys=True).replace(".0,", ","))
    for path in home.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert list(load_bundles(tmp_path).values()) == [bundle()]


DAMAGE = {
    "a cut record": ("bundle.json", lambda data: data[:200], "no record of a bundle"),
    "another document": ("bundle.json", lambda data: b"[1]", "no record of a bundle"),
    "a changed figure": ("bundle.json", lambda data: data.replace(b"32", b"64"), "changed since it was saved"),
    "a newer format": ("bundle.json", lambda data: b'{"format": 2}', "format version 2, from a newer kopt"),
    "no record": ("bundle.json", None, "cannot be read"),
    "a changed kernel": ("*.py", lambda data: data.replace(b"tl.abs", b"tl.exp"), "changed since it was audited"),
    "binary": ("*.py", lambda data: b"\xff\xfe\x00", "not UTF-8"),
    "no kernel": ("*.py", None, "cannot be read"),
}


@pytest.mark.parametrize(("name", "spoil", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(tmp_path, name, spoil, cause):
    (path,) = save_bundle(bundle(), tmp_path).glob(name)
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(InputError, match=cause):
        load_bundles(tmp_path)


def test_a_folder_without_bundles_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no saved kernels"):
        load_bundles(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        load_bundles(tmp_path / "missing")
