"""`kopt doctor`."""

import importlib.util
import os
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from kopt.commands import options, output
from kopt.errors import InputError, KoptError
from kopt.hw.checks import Check

if TYPE_CHECKING:
    from kopt.config.settings import Settings

ENOUGH_DISK = 2 * 2**30


def doctor(
    context: typer.Context,
    device: options.Device = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Say what works on this machine, and how to mend the rest. No request is sent."""
    from kopt.config.settings import Settings

    try:
        settings = options.settings_from(context)
        checks = [Check("settings", True, "they are valid")]
    except InputError as error:
        settings = Settings()
        checks = [Check("settings", False, str(error), "Mend that; the checks below use the defaults.")]
    checks += [*_machine(settings), _limits(), _llms(settings), *_tools(), *_disks(settings)]
    if as_json:
        output.Document.print({"checks": [asdict(check) for check in checks]})
        return
    rows = []
    for check in checks:
        rows.append(["ok" if check.ok else "no", check.name, check.detail])
        rows += [["", "", check.remedy]] if check.remedy and not check.ok else []
    output.say(output.table(rows))


def _machine(settings: "Settings") -> list[Check]:
    import anyio

    from kopt.engine.pools.local import diagnose

    try:
        return anyio.run(diagnose, settings)
    except KoptError as error:
        return [Check("workers", False, str(error), "No task can run until that is mended.")]


def _limits() -> Check:
    from kopt.hw import cgroups, devices

    cores, visible = len(devices.allowed_cores()), len(os.sched_getaffinity(0))
    quota = f" of {visible}, under a CPU quota of {cgroups.cpu_quota():g}" if cores < visible else ""
    return Check("limits", True, f"{cores} core(s){quota}; {cgroups.available_memory() / 2**30:.1f} GB of memory free")


def _llms(settings: "Settings") -> Check:
    from kopt.engine.pools.llm import describe

    if not settings.model:
        remedy = "To add an LLM, pass --model PROVIDER/NAME or set KOPT_MODEL, and put its keys in KOPT_API_KEYS."
        return Check("models", False, "none is set, so runs use the built-in proposer alone", remedy)
    try:
        return Check("models", True, "; ".join(describe(settings)))
    except InputError as error:
        return Check("models", False, str(error), "Mend that, or run without --model.")


def _tools() -> list[Check]:
    from kopt.hw.profilers.ncu import find as find_ncu

    estimate = "not found, so {} profiles are estimates from times and the roofline"
    ncu, perf = find_ncu(), shutil.which("perf")
    has_ray = importlib.util.find_spec("ray") is not None
    return [
        Check("ncu", bool(ncu), ncu or estimate.format("GPU"), "" if ncu else "Put Nsight Compute's ncu on PATH."),
        Check("perf", bool(perf), perf or estimate.format("CPU"), "" if perf else "Install linux-perf or linux-tools."),
        Check("ray", True, "installed")
        if has_ray
        else Check("ray", False, "not installed; only --ray needs it", "Install kopt with its `ray` extra."),
    ]


def _disks(settings: "Settings") -> list[Check]:
    places = {
        "disk": (Path(settings.out or "runs").expanduser().absolute(), "Free some space, or choose another --out."),
        "scratch": (Path(tempfile.gettempdir()), "Free some space, or set TMPDIR."),
    }
    checks = []
    for name, (path, remedy) in places.items():
        existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        free = shutil.disk_usage(existing).free
        writable = os.access(existing, os.W_OK)
        ok = writable and free >= ENOUGH_DISK
        detail = f"{free / 2**30:.1f} GB free for {path}" if writable else f"{existing} cannot be written"
        checks.append(Check(name, ok, detail, "" if ok else remedy))
    return checks
