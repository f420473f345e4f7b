"""Turns a proposal into a candidate, and keeps from the workers what cannot run or has run already."""

import asyncio
import re
from functools import partial

from kopt.engine.llm.prompts import region_of
from kopt.engine.llm.replies import read_candidate, with_weight_cache
from kopt.engine.search.knobs import structure_of
from kopt.engine.state.job import Job
from kopt.parsing import parse_module
from kopt.records import Candidate, Failure, Reason, Task, digest
from kopt.source.scopes import global_names
from kopt.source.tasks import MAX_SOURCE_BYTES

# Comments and docstrings. Other strings are matched so that a "#" in one starts no comment, and are captured.
_REMARKS = re.compile("|".join(["#.*", '"""(?s:.*?)"""', "'''(?s:.*?)'''", '"([^"\\n]*)"', "'([^'\\n]*)'"]))
_SLOW_TO_PARSE = 2**14  # characters. A whole model's seed would hold the event loop for half a second.
_LAYOUT = b" \t\r\n\f\\;"


async def screen(job: Job) -> None:
    await job.search.shared.make_durable(job.reply_stored_at)
    try:
        await _screen(job)
    except (RecursionError, ValueError) as error:
        # A stored reply is read again by every resume, so one that meets Python's own limits must not pass for a bug.
        if isinstance(error, ValueError) and "integer string conversion" not in str(error):
            raise
        job.outcome = Failure(
            Reason.TOO_LARGE, "The code nests too deeply, or holds a number thousands of digits long."
        )


async def _screen(job: Job) -> None:
    search, proposal = job.search, job.proposal
    assert proposal is not None
    source: str | Failure
    if job.reply is not None:
        edited = proposal.parents[0].candidate if proposal.parents else None
        region = region_of(job.key, search.briefing)
        base = edited.source if edited else search.briefing.frame if region else None
        source = read_candidate(job.reply, search.task, base, region)
        if isinstance(source, str):
            source = with_weight_cache(source, search.task, search.info)
    else:
        assert proposal.source is not None
        source = proposal.source
    if isinstance(source, Failure):
        job.outcome = source
        return
    if len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
        job.outcome = Failure(Reason.TOO_LARGE, f"The file is over the limit of {MAX_SOURCE_BYTES // 2**20} MB.")
        return

    # A knob move names its structure, which has been through here before.
    structure = proposal.structure if job.reply is None and proposal.parents else None
    if structure is None:
        analyse = partial(_structure_or_failure, source, search.task)
        found = await asyncio.to_thread(analyse) if len(source) > _SLOW_TO_PARSE else analyse()
        if isinstance(found, Failure):
            job.candidate = Candidate(source, digest(source))
            job.outcome = found
            return
        structure = found
    job.candidate = Candidate(source, structure)
    _claim_program(job, fingerprint(job.candidate))


def _structure_or_failure(source: str, task: Task) -> str | Failure:
    return check(source, task) or structure_of(source)


def check(source: str, task: Task) -> Failure | None:
    try:
        tree = parse_module(source)
    except SyntaxError as error:
        return Failure(Reason.SYNTAX_ERROR, f"Line {error.lineno or 1}: {error.msg}.")
    except (ValueError, RecursionError, MemoryError) as error:
        return Failure(Reason.SYNTAX_ERROR, f"The file cannot be parsed: {error}.")
    wanted = task.entry if task.kind == "operator" else "ModelNew"
    if wanted and not {wanted, "*"} & global_names(tree):
        return Failure(Reason.INTERFACE, f"The file does not define `{wanted}`.")
    return None


def fingerprint(candidate: Candidate) -> str:
    """The same for sources that differ only in comments and format.

    The structure already tells programs apart, all but their knob values. For those the bare text is enough, and
    is far quicker to get than a syntax tree.
    """
    text = "".join(filter(None, _REMARKS.split(candidate.source))).encode().translate(None, _LAYOUT)
    for bracket in (b")", b"]", b"}"):
        text = text.replace(b"," + bracket, bracket)
    return digest(candidate.structure + text.translate(None, b"()").decode())


def _claim_program(job: Job, program: str) -> None:
    search = job.search
    job.fingerprint = program
    job.is_duplicate = program in search.fingerprints_in_flight or search.store.original(program) is not None
    if not job.is_duplicate:
        search.fingerprints_in_flight.add(program)
        job.holdings.callback(search.fingerprints_in_flight.remove, program)
