"""Finding devices, on made-up NVML data."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from kopt.engine.pools.local.pool import share_cores
from kopt.errors import InputError
from kopt.hw import cgroups, cuda_probe, devices, installation, nvidia
from kopt.records import Device

GIB = 2**30


def card(letter, name="Big", capability=(9, 0), **fields):
    usual = {"uuid": f"GPU-{letter}123", "name": name, "capability": capability, "free": 70 * GIB, "instances": None}
    return SimpleNamespace(**usual | fields)


@pytest.fixture
def machine(monkeypatch):
    """A number in the place of a card, an instance or `free` is NVML's error for it."""
    state = SimpleNamespace(cards=[], init_error=0, driver=13000, torch=("2.13.0", "13.0", None), cuda=None, notices=[])

    def given(value, is_error=lambda value: isinstance(value, int) and 0 < value < 1000):
        if is_error(value):
            raise pynvml.NVMLError(value)
        return value

    def whole_of(instance):
        return next(each for each in state.cards if instance in (each.instances or ()))

    functions = {
        "nvmlInit": lambda: given(state.init_error),
        "nvmlSystemGetCudaDriverVersion": lambda: state.driver,
        "nvmlDeviceGetCount": lambda: len(state.cards),
        "nvmlDeviceGetHandleByIndex": lambda index: given(state.cards[index]),
        "nvmlDeviceGetUUID": lambda handle: handle.uuid,
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetCudaComputeCapability": lambda handle: handle.capability,
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(free=given(handle.free)),
        "nvmlDeviceGetMigMode": lambda handle: [1, 1] if handle.instances else given(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: len(handle.instances),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, index: given(handle.instances[index]),
        "nvmlDeviceGetHandleByUUID": lambda uuid: next(
            part for each in state.cards for part in each.instances if getattr(part, "uuid", "") == uuid
        ),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": whole_of,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(installation, "torch_build", lambda: installation.TorchBuild(*state.torch))
    monkeypatch.setattr(nvidia, "ask_cuda", lambda: state.cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    state.discover = lambda *wanted: devices.discover(wanted, notify=state.notices.append)
    state.selectors = lambda *wanted: [devices.cuda_selector(device) for device in state.discover(*wanted)]
    nvidia._cuda_order.cache_clear()
    yield state
    nvidia._cuda_order.cache_clear()


@pytest.fixture
def three_gpus(machine):
    machine.cards = [card("a"), card("b"), card("c", "Small", (8, 6))]
    return machine


def test_auto_takes_every_gpu_of_the_first_model(three_gpus):
    assert (three_gpus.selectors("auto"), three_gpus.notices) == (["GPU-a123", "GPU-b123"], [])


def test_numbers_count_within_cuda_visible_devices(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,0,7,2")
    assert three_gpus.selectors("cuda") == ["GPU-b123", "GPU-a123"]
    assert three_gpus.selectors("cuda:1") == three_gpus.selectors("1") == ["GPU-a123"]


def test_with_no_visible_gpu_auto_is_the_cpu(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (three_gpus.discover("auto")[0].kind, three_gpus.notices) == ("cpu", [])


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [(["cuda:5"], "3 GPU"), (["cuda"], "differ"), (["cpu", "0"], "mixed"), (["tpu"], "unknown")],
)
def test_a_bad_device_names_the_cause(three_gpus, wanted, cause):
    with pytest.raises(InputError, match=cause):
        three_gpus.discover(*wanted)


def test_gpus_are_numbered_as_cuda_numbers_them(machine, monkeypatch):
    machine.cards = [card("a", "L4", (8, 9)), card("b", "A100", (8, 0))]
    machine.cuda = cuda_probe.CudaView(13000, ["b123", "a123"])
    assert machine.selectors("auto") == machine.selectors("cuda:0") == ["GPU-b123"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert machine.selectors("cuda:0") == ["GPU-a123"]


def test_where_cuda_gives_no_order_the_newest_gpu_is_first(machine, monkeypatch):
    machine.cards = [card("a", "T400", (7, 5)), card("b", "RTX 4090", (8, 9))]
    assert machine.selectors("auto") == ["GPU-b123"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert machine.selectors("auto") == ["GPU-a123"]


def test_a_lost_gpu_costs_only_itself(machine, monkeypatch):
    machine.cards = [pynvml.NVML_ERROR_GPU_IS_LOST, card("b")]
    assert machine.selectors("auto") == ["GPU-b123"]
    assert "cuda:0 cannot be used: GPU is lost" in machine.notices.pop()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert (machine.selectors("auto"), machine.notices) == (["GPU-b123"], [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(InputError, match="GPU is lost"):
        machine.discover("auto")


def test_a_failing_driver_does_not_become_a_cpu_run(machine):
    machine.init_error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.raises(InputError, match=r"mismatch.*reboot"):
        machine.discover("auto")
    assert machine.discover("cpu")[0].kind == "cpu"


@pytest.mark.parametrize(
    ("facts", "notice"),
    [
        ({"init_error": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, None),
        ({"init_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, "Driver Not Loaded"),
        ({"torch": ("2.13.0", None, "7.1")}, "ROCm"),
        ({"torch": ("2.13.0", None, None), "cards": [card("a")]}, "built without CUDA"),
    ],
)
def test_auto_says_why_it_takes_the_cpu_where_a_gpu_may_be(machine, facts, notice):
    vars(machine).update(facts)
    assert machine.discover("auto")[0].kind == "cpu"
    assert [notice in each for each in machine.notices] == ([True] if notice else [])
    with pytest.raises(InputError, match=notice or "no NVIDIA GPU"):
        machine.discover("cuda")


def test_an_old_driver_is_told_its_cures(machine):
    machine.cards, machine.driver = [card("a")], 12040
    with pytest.raises(InputError, match=r"up to 12\.4.*580 or later.*torch==2\.13\.0.*cu126"):
        machine.discover("auto")
    machine.cuda = cuda_probe.CudaView(13000, ["a123"])  # a compatibility package
    assert machine.selectors("auto") == ["GPU-a123"]
    machine.cuda, machine.torch = None, ("2.13.0", "12.6", None)
    assert machine.selectors("auto") == ["GPU-a123"]


def test_a_gpu_before_ampere_gets_a_warning_and_one_that_cuda_has_dropped_an_error(machine):
    machine.cards = [card("a", "T4", (7, 5))]
    assert machine.selectors("auto") == ["GPU-a123"]
    assert "T4 is sm_75, and Triton supports sm_80" in machine.notices[0]
    machine.cards = [card("a", "V100", (7, 0))]
    with pytest.raises(InputError, match=r"dropped the V100.*cu126"):
        machine.discover("auto")


def test_missing_python_headers_are_named_with_their_package(three_gpus, monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.delenv("CPATH", raising=False)
    with pytest.raises(InputError, match=r"no Python\.h: install python3\.\d+-dev"):
        three_gpus.discover("auto")
    three_gpus.discover("cpu")
    assert "Python.h" in three_gpus.notices[0]


@pytest.mark.parametrize(("listed", "selector", "free"), [(None, "MIG-x", 9 * GIB), ("MIG-y", "MIG-y", 19 * GIB)])
def test_a_mig_instance_has_its_own_memory(machine, monkeypatch, listed, selector, free):
    parts = [card("", uuid="MIG-x", free=9 * GIB), card("", uuid="MIG-y", free=19 * GIB)]
    machine.cards = [card("a", free=pynvml.NVML_ERROR_NO_PERMISSION, instances=[pynvml.NVML_ERROR_NOT_FOUND, *parts])]
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    (device,) = machine.discover("auto")
    assert (devices.cuda_selector(device), devices.free_memory(device)) == (selector, free)


@pytest.mark.parametrize(
    ("error", "free"), [(pynvml.NVML_ERROR_NOT_SUPPORTED, 5), (pynvml.NVML_ERROR_NO_PERMISSION, 0)]
)
def test_the_hosts_memory_counts_only_for_a_gpu_that_shares_it(machine, monkeypatch, error, free):
    monkeypatch.setattr(cgroups, "available_memory", lambda: 5)
    machine.cards = [card("a", free=error)]
    assert devices.free_memory(machine.discover("auto")[0]) == free


@pytest.mark.gpu
def test_nvml_and_the_driver_agree_with_torch():
    import torch

    properties = torch.cuda.get_device_properties(0)
    notices = []
    (device,) = devices.discover(["cuda:0"], notify=notices.append)
    gpu, view = nvidia.visible_gpus()[0], cuda_probe.ask_cuda()
    assert (gpu.uuid, gpu.arch) == (f"GPU-{properties.uuid}", f"sm_{properties.major}{properties.minor}")
    assert view.uuids[0] == str(properties.uuid)
    assert view.version // 1000 >= int(torch.version.cuda.partition(".")[0])
    assert 0 < devices.free_memory(device) <= 1.05 * properties.total_memory
    assert notices == [] or properties.major < 8


def test_threads_are_bounded_by_the_affinity(monkeypatch):
    monkeypatch.setattr(devices, "allowed_cores", lambda: [4, 5, 6])
    assert devices.discover(["cpu"])[0].units == 3
    with pytest.raises(InputError, match="3 core"):
        devices.discover(["cpu"], threads=4)


@pytest.mark.parametrize(("quota", "cores"), [(3.65, [0, 2, 3]), (0.5, [0]), (5, [0, 1, 2, 3, 4]), (8, list(range(8)))])
def test_a_quota_gets_as_many_idle_physical_cores_as_it_pays_for(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(devices, "siblings_of", lambda core: {core, core ^ 4})
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [0, 0, 0, 0, 0, 90, 0, 0])
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    assert devices.allowed_cores() == cores
    assert devices.discover(["cpu"])[0].units == len(cores)


def test_compiles_keep_off_the_timing_cores_and_their_siblings(monkeypatch):
    monkeypatch.setattr(devices, "siblings_of", lambda core: {core, core ^ 4})
    gpus = [Device("cuda", "Big", index) for index in range(2)]
    assert share_cores(list(range(8)), gpus) == ((0, 1, 4, 5), [(7,), (6,)])
    assert share_cores([0, 1], [Device("cpu", "", units=2)]) == ((0, 1), [(0, 1)])
