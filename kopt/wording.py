"""How figures and other people's text are written, in the exported file, the page and the terminal."""

from __future__ import annotations

from kopt.records import Device

BASELINES = {
    "eager": "eager PyTorch",
    "compile": "torch.compile",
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
    """`text` with its control characters spelled out, so that it cannot steer a terminal or end a comment."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [... {len(text) - limit:,} more characters]"
