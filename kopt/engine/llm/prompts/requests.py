"""One function for each thing that kopt asks of an LLM. The wording is in templates/."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from kopt.engine.llm.prompts import breakdown, digests, reference
from kopt.engine.llm.prompts.excerpts import Excerpt, differences, excerpt
from kopt.engine.llm.prompts.findings import Analysis
from kopt.engine.llm.prompts.folding import folded
from kopt.engine.llm.prompts.roles import Role
from kopt.engine.llm.replies.managing import can_replay
from kopt.engine.llm.replies.reader import entry_names
from kopt.records import Briefing, Failure, HotRegion, Profile, Request, Task, TaskInfo, Trial
from kopt.records.sweep import KernelTime
from kopt.records.target import target_of
from kopt.records.task import WORST_ELEMENT_FACTOR
from kopt.source.regions import code_of, is_frame, is_written

if TYPE_CHECKING:
    import jinja2

STAGES = ("grid_and_parallel", "block_tiling", "memory_and_tuning", "memory_access", "advanced_memory")

# Characters of one candidate that a prompt shows, and that the prompt for a small context shows.
_CODE_CHARS = 24_000
_SHORT_CODE_CHARS = 4_000
_EXAMPLE_CHARS = 12_000
# The same for the traced graph and the layers' source together.
_MODEL_CHARS = 24_000
_SHORT_MODEL_CHARS = 6_000


@dataclass(frozen=True)
class Context:
    task: Task
    info: TaskInfo
    llm: str | None = None
    role: Role | None = None
    advice: str = ""
    examples: Sequence[str] = ()
    history: Sequence[Trial] = ()
    briefing: Briefing = field(default_factory=Briefing)


def seed(context: Context, number: int = 1) -> Request:
    """Seeds with different numbers are pointed in different directions."""
    return _request("seed", context, with_examples=True, number=number)


def repair(context: Context, failed: Trial, parent: Trial | None = None) -> Request:
    """`parent` is what `failed` was made from. Of a large file, it lets the prompt show what was changed."""
    if (part := region_of(failed.key, context.briefing)) and is_frame(_source(failed), [part]):
        return region(context, part, failed)
    parent = parent or next((each for each in context.history if failed.parents[:1] == (each.number,)), None)
    suspects = re.findall(r"\w+", failed.failure.detail) if failed.failure else []
    if parent and parent.candidate and len(_source(failed)) > _SHORT_CODE_CHARS:
        suspects = differences(_source(failed), parent.candidate.source) + suspects
    return _request("repair", context, [failed], suspects=suspects)


def region(
    context: Context,
    part: HotRegion,
    parent: Trial | None,
    number: int = 1,
    faster: Trial | None = None,
    times: Mapping[int, Sequence[KernelTime]] | None = None,
) -> Request:
    """`parent` is a frame, which may have failed. Without one, the answer goes into the briefing's.

    `faster` is a frame that beats it with no LLM's code in this region. `times` are those of frames' steps, by
    their trials' numbers.
    """

    def times_of(frame: Trial | None) -> dict[str, Any]:
        found = (times or {}).get(frame.number, ()) if frame else ()
        if steps := breakdown.steps_of(found, part.name, context.info.device):
            return {"regions": breakdown.by_region(found), "steps": steps}
        own = digests.kernels_in(frame, code_of(_source(frame), part.functions)) if frame else []
        return {"regions": "", "steps": own}

    code = code_of(_source(parent), part.functions) if parent else ""
    written = code if parent and is_written(_source(parent), part) else ""
    history = [each for each in context.history if region_of(each.key, context.briefing) == part]
    return _request(
        "region",
        replace(context, history=history),
        [parent] if parent else [],
        with_examples=not written,
        region=part,
        plain=folded(part.code),
        number=number,
        written=written,
        present=times_of(parent),
        faster=faster,
        generated=times_of(faster),
    )


def region_key(part: HotRegion, number: int) -> str:
    return f"region/{part.name}/{number}"


def region_of(key: str, briefing: Briefing) -> HotRegion | None:
    """The one that the trial with this key was asked for, also if it is a repair."""
    return next((each for each in briefing.regions if key.startswith(f"region/{each.name}/")), None)


def retry(request: Request, failure: Failure) -> Request:
    """The same request again, after a reply that held no usable file."""
    return _with_note(request, _templates().get_template("retry.md").render(failure=failure))


def alternative(request: Request, rank: int) -> Request:
    """The same request while `rank - 1` others like it are being answered."""
    return _with_note(request, _templates().get_template("alternative.md").render(rank=rank))


def _with_note(request: Request, note: str) -> Request:
    short = request.short_prompt and f"{request.short_prompt}\n\n{note}"
    return replace(request, prompt=f"{request.prompt}\n\n{note}", short_prompt=short)


def mutate(context: Context, parent: Trial, rewrite: bool = False, profile: Profile | None = None) -> Request:
    return _request("mutate", context, [parent], profile, with_examples=rewrite, rewrite=rewrite)


def crossover(context: Context, first: Trial, second: Trial) -> Request:
    return _request("crossover", context, [first, second])


def differential(context: Context, target: Trial, best: Trial, random: Trial) -> Request:
    return _request("differential", context, [target, best, random])


def stage(context: Context, parent: Trial, name: str, profile: Profile | None = None) -> Request:
    return _request("stage", context, [parent], profile, stage=name)


def rescue_analysis(context: Context, trial: Trial, profile: Profile | None = None) -> Request:
    return _request("rescue_analysis", context, [trial], profile)


def rescue_rewrite(context: Context, trial: Trial, analysis: Analysis) -> Request:
    return _request("rescue_rewrite", context, [trial], with_examples=True, analysis=analysis)


def advice(context: Context, best: Trial, profile: Profile | None = None) -> Request:
    return _request("advice", context, [best], profile)


def _request(
    template: str,
    context: Context,
    parents: Sequence[Trial] = (),
    profile: Profile | None = None,
    *,
    with_examples: bool = False,
    suspects: Sequence[str] = (),
    **particulars: Any,
) -> Request:
    task, info = context.task, context.info
    times_title, times = reference.baseline_times(info, context.briefing)
    facts = {
        "briefing": context.briefing,
        "target": target_of(info.device.arch),
        "worst_element_factor": WORST_ELEMENT_FACTOR,
        "can_replay": can_replay(info),
        "times_title": times_title,
        "task": task,
        "info": info,
        "device": info.device,
        "gpu": info.device.kind == "cuda",
        "triton": tuple(map(int, re.findall(r"\d+", info.device.triton_version)[:2])),
        "entry": "` or `".join(sorted(entry_names(task))),
        "role": context.role,
        "advice": context.advice,
        "parents": parents,
        "counters": digests.counters(parents[0], profile) if parents else [],
        **particulars,
    }
    wanted = [*suspects, *digests.hot_kernels(parents[0], profile)] if parents else []
    page = _templates().get_template(f"{template}.md")
    prompt = page.render(
        facts,
        reference=reference.reference(task, context.briefing, _MODEL_CHARS),
        times=times,
        excerpts=_excerpts(task, parents, wanted, _CODE_CHARS),
        examples=_examples(context.examples, parents) if with_examples else [],
        failures=digests.failures(context.history, parents),
        slower=digests.slower(context.history, parents),
    )
    short = page.render(
        facts,
        reference=reference.reference(task, context.briefing, _SHORT_MODEL_CHARS),
        times=[],
        excerpts=_excerpts(task, parents, wanted, _SHORT_CODE_CHARS),
        examples=[],
        failures=[],
        slower=[],
    )
    system = _templates().get_template("system.md").render(facts)
    return Request(_tidy(system), _tidy(prompt), context.llm, _tidy(short) if len(short) < len(prompt) else None)


def _source(trial: Trial) -> str:
    if trial.candidate is None:
        raise ValueError(f"trial {trial.number} has no code to show")
    return trial.candidate.source


def _excerpts(task: Task, parents: Sequence[Trial], wanted: Sequence[str], budget: int) -> list[Excerpt]:
    """The first parent's hot kernels, and of the others the hot ones in which they differ from it."""
    shown: list[Excerpt] = []
    for parent in parents:
        source = reference.without_reference(_source(parent), task)
        if shown and len(source) > budget:
            hot = digests.hot_kernels(parent, None)
            changed = differences(source, _source(parents[0]))
            shown.append(excerpt(source, budget // 2, [name for name in hot if name in changed] + changed or hot))
        else:
            shown.append(excerpt(source, budget, wanted))
    return shown


def _examples(examples: Sequence[str], parents: Sequence[Trial]) -> list[str]:
    """As many as fit, apart from any that the first parent already holds."""
    chosen: list[str] = []
    for example in dict.fromkeys(each.strip() for each in examples):
        known = bool(parents) and example in _source(parents[0])
        if example and not known and sum(map(len, chosen)) + len(example) <= _EXAMPLE_CHARS * (1 if chosen else 2):
            chosen.append(example)
    return chosen


def _tidy(text: str) -> str:
    return text.strip("\n")


def _fenced(code: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", code))])
    body = code.strip("\n")
    return f"{fence}{language}\n{body}\n{fence}"


@cache
def _templates() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        ranges=digests.ranges,
        weights=reference.weights,
        fenced=_fenced,
        number=digests.number,
        clip=digests.clip,
        listed=digests.values,
        outcome=digests.outcome,
    )
    return environment
