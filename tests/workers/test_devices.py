import sys
from types import SimpleNamespace

import pytest

from kopt.engine.pools.local.pool import share_cores
from kopt.errors import InputError
from kopt.hw import devices
from kopt.records import Device


@pytest.fixture
def three_gpus(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{'abc'[handle]}123",
        nvmlDeviceGetName=lambda handle: "Small" if handle == 2 else "Big",
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(devices, "_torch_has_cuda", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def selectors(*wanted):
    return [devices.cuda_selector(device) for device in devices.discover(wanted)]


def test_auto_takes_every_gpu_of_the_first_model(three_gpus):
    assert selectors("auto") == ["GPU-a123", "GPU-b123"]


def test_numbers_count_within_cuda_visible_devices(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,0,7,2")
    assert selectors("cuda") == ["GPU-b123", "GPU-a123"]
    assert selectors("cuda:1") == selectors("1") == ["GPU-a123"]


def test_with_no_visible_gpu_auto_is_the_cpu(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.discover(["auto"])[0].kind == "cpu"


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [(["cuda:5"], "3 GPU"), (["cuda"], "differ"), (["cpu", "0"], "mixed"), (["tpu"], "unknown")],
)
def test_a_bad_device_names_the_cause(three_gpus, wanted, cause):
    with pytest.raises(InputError, match=cause):
        devices.discover(wanted)


def test_threads_are_bounded_by_the_affinity(monkeypatch):
    monkeypatch.setattr(devices, "allowed_cores", lambda: [4, 5, 6])
    assert devices.discover(["cpu"])[0].units == 3
    with pytest.raises(InputError, match="3 core"):
        devices.discover(["cpu"], threads=4)


def test_compiles_keep_off_the_timing_cores_and_their_siblings(monkeypatch):
    monkeypatch.setattr(devices, "siblings_of", lambda core: {core, core ^ 4})
    gpus = [Device("cuda", "Big", index) for index in range(2)]
    assert share_cores(list(range(8)), gpus) == ((0, 1, 4, 5), [(7,), (6,)])
    assert share_cores([0, 1], [Device("cpu", "", units=2)]) == ((0, 1), [(0, 1)])
