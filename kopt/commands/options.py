"""The flags that several commands share. None means not given, so that the environment and kopt.toml can speak."""

from __future__ import annotations

import tomllib
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kopt.errors import InputError

if TYPE_CHECKING:
    from kopt.config.settings import Settings


def flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Json = Annotated[bool, flag("--json", None, "Print one JSON document on stdout, and nothing else there.")]
Config = Annotated[str | None, flag("--config", "FILE", "The settings file. Default: kopt.toml, if there is one.")]
Set = Annotated[list[str] | None, flag("--set", "NAME=VALUE", "Any setting, as in llm.max_tokens=8000. Repeatable.")]
Device = Annotated[list[str] | None, flag("--device", "D", "auto (the default), cpu, cuda, cuda:N or N. Repeatable.")]
Threads = Annotated[int | None, flag("--threads", "N", "Threads of a CPU target. Default: all allowed cores.")]
Timeout = Annotated[
    float | None, flag("--timeout", "S", "One candidate's deadline. Default: from the baseline's time.")
]
Precision = Annotated[
    str | None, flag("--precision", "P", "reference (the default), or tf32, fp16 or bf16 for candidates and baselines.")
]
Mode = Annotated[str | None, flag("--mode", "M", "eval or train. Default: as the constructor leaves the module.")]
Entry = Annotated[str | None, flag("--entry", "NAME", "An operator's function, where several launch kernels.")]
Inputs = Annotated[
    list[str] | None, flag("--inputs", "SPEC", 'The arguments, as in "f32[512,512],f32[512]". Repeat for other sizes.')
]
AllowTorch = Annotated[bool | None, flag("--allow-torch/--no-allow-torch", None, "Admit rewrites with no kernel.")]
Backward = Annotated[bool | None, flag("--backward/--no-backward", None, "Training: the backward pass too.")]
MaxMemory = Annotated[
    str | None, flag("--max-memory", "SIZE", "A call's peak memory: 2GiB, or 60% of the leanest baseline's.")
]
MaxAutotune = Annotated[
    bool | None, flag("--max-autotune/--no-max-autotune", None, "That baseline too. Default: in runs of 10 minutes.")
]
Seed = Annotated[int | None, flag("--seed", "N", "The seed of the search. Default: 0.")]
Model = Annotated[list[str] | None, flag("--model", "PROVIDER/NAME", "An LLM. Repeatable. Default: KOPT_MODEL.")]
BaseUrl = Annotated[str | None, flag("--base-url", "URL", "With openai/NAME, any compatible server.")]

SEARCH_FLAGS = ("population", "generations", "num_seeds", "stages", "maco")


def settings_from(context: typer.Context) -> Settings:
    """The settings of a command whose parameters are named after them."""
    from kopt.config.load import load_settings
    from kopt.config.settings import Settings

    given = dict(map(_assignment, context.params.get("assignments") or ()))
    for name, value in context.params.items():
        if value not in (None, (), []) and name in (*Settings.__struct_fields__, *SEARCH_FLAGS):
            given[f"search.{name}" if name in SEARCH_FLAGS else name] = value
    if isinstance(given.get("inputs"), list | tuple) and len(given["inputs"]) == 1:
        [given["inputs"]] = given["inputs"]
    return load_settings(given, context.params.get("config"), as_flags=True)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, not {text!r}")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.strip(), value
