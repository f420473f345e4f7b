"""How figures and other people's text are written, in the exported file, the page and the terminal."""

from __future__ import annotations

from collections.abc import Iterable

from kopt.records import Device, Measurement
from kopt.records.trial import PointTiming
from kopt.records.workload import Range

BASELINES = {
    "eager": "eager PyTorch",
    "compile": "torch.compile",
    "compile_dynamic": "torch.compile(dynamic=True)",
    "compile_dynamic_graph": "torch.compile(dynamic=True) with CUDA graph replay",
    "max_autotune": "torch.compile in max-autotune mode",
    "max_autotune_graph": "torch.compile in max-autotune mode with CUDA graph replay",
    "graph": "CUDA graph replay",
    "compile_graph": "torch.compile with CUDA graph replay",
    "original": "the original",
}


def baseline(name: str) -> str:
    return BASELINES.get(name, name)


def latency(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms < 0.9995:
        return f"{ms * 1000:.3g} us"
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:.3g} s"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def interval(ends: tuple[float, float] | None) -> str:
    return "no interval was measured" if ends is None else f"95% interval {ends[0]:.2f} to {ends[1]:.2f}"


def rival(timing: Measurement) -> str:
    """The strongest baseline, by name."""
    tables = [each.baselines_ms for each in timing.points] or [timing.baselines_ms]
    names = {min(times, key=times.__getitem__) for times in tables}
    if len(names) > 1:
        return "the strongest baseline at each shape"
    return baseline(*names) + (", the strongest baseline" if len(tables[0]) > 1 else "")


def claim(timing: Measurement) -> str:
    """What a timing shows, and no more than that."""
    speedup, ends = timing.speedup, f" ({interval(timing.interval)})" if timing.interval else ""
    if timing.standing == "unmeasured":
        return f"unmeasured against {rival(timing)}, as other work on the machine disturbed the timing"
    text = f"{ratio(speedup['strongest'])} {rival(timing)}{ends}"
    if timing.standing == "tie":
        text = f"a tie with {rival(timing)}{ends}"
    if speedup.get("eager", speedup["strongest"]) != speedup["strongest"]:
        text += f"; {ratio(speedup['eager'])} {baseline('eager')}"
    return text


def brief(timing: Measurement | None) -> str:
    """The speed-up over the strongest baseline, for a table's cell."""
    if timing is None or timing.standing == "unmeasured":
        return "unmeasured"
    ends = f" ({timing.interval[0]:.2f} to {timing.interval[1]:.2f})" if timing.interval else ""
    return ("tie" if timing.standing == "tie" else ratio(timing.speedup["strongest"])) + ends


def alone(timing: PointTiming) -> Measurement:
    return Measurement(timing.latency_ms, baselines_ms=timing.baselines_ms, interval=timing.interval)


def point(timing: PointTiming) -> str:
    result = claim(alone(timing)).replace(", the strongest baseline", "")
    return f"{sizes(timing.sizes)}: {latency(timing.latency_ms)}, {result}"


def tf32(ms: float) -> str:
    return f"eager PyTorch takes {latency(ms)} with TF32 on, which is less exact and so no baseline"


def memory(size: int) -> str:
    power = min(3, max(size.bit_length() - 1, 0) // 10)
    return f"{size / 1024**power:.{4 if size >= 1000 * 1024**power else 3}g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def peak(timing: Measurement) -> str:
    rivals = ", ".join(f"{baseline(name)}: {memory(size)}" for name, size in timing.baselines_bytes.items())
    return f"{memory(timing.peak_bytes or 0)} beyond the weights and inputs" + (f" ({rivals})" if rivals else "")


def sizes(values: dict[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def bounds(ranges: Iterable[Range]) -> str:
    return " and ".join(f"{each.name} from {each.low} to {each.high}" for each in ranges) or "elsewhere"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "price unknown"
    return f"${cost:,.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def device(target: Device) -> str:
    traits = [target.arch, count(target.units, "thread") if target.kind == "cpu" else ""]
    return f"{target.name} ({', '.join(filter(None, traits))})" if any(traits) else target.name


def printable(text: str, keep: str = "") -> str:
    """`text` with its control characters escaped, so that it cannot steer a terminal or end a comment."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [... {len(text) - limit:,} more characters]"
