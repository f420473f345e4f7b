"""A profile from times, registers and the device's measured ceilings, for when no counters can be read."""

from __future__ import annotations

from kopt.records import KernelUse, Measurement, Profile, TaskInfo

_WARP = 32


def estimate(info: TaskInfo, measured: Measurement | None) -> Profile:
    note = "These figures are estimates, from times and the ceilings measured on this device."
    if measured is None:
        return Profile("estimate", note=note)
    seconds = measured.latency_ms / 1e3
    totals = {"bytes_a_second": info.bytes_moved / seconds, "flops_a_second": info.flops / seconds}
    if info.peak_bandwidth:
        totals["bandwidth_pct"] = 100 * totals["bytes_a_second"] / info.peak_bandwidth
    if info.peak_flops and info.flops:
        totals["flops_pct"] = 100 * totals["flops_a_second"] / info.peak_flops
    kernels = sorted(measured.kernels, key=lambda use: -use.time_ms)
    return Profile("estimate", tuple(_row(use, info.device.kind == "cuda") for use in kernels), totals, note=note)


def _row(use: KernelUse, on_gpu: bool) -> dict[str, float | str]:
    row: dict[str, float | str] = {"name": use.name, "time_ms": use.time_ms, "launch__grid_size": use.programs}
    if on_gpu:
        row |= {
            "launch__registers_per_thread": use.registers,
            "launch__block_size": _WARP * use.num_warps,
            "launch__shared_mem_per_block_dynamic": use.shared_bytes,
            "register_spills": use.spills,
        }
    return row
