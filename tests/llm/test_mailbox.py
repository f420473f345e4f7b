import anyio
import pytest

from kopt.config.llm import LLMSettings
from kopt.config.settings import Settings
from kopt.engine.pools.llm import open_proposer
from kopt.engine.pools.llm.mailbox import stem_of
from kopt.errors import Stopped
from tests.engine.fakes import campaign, kernel, loops, make_task, workers
from tests.engine.virtual import run_virtually
from tests.llm.asking import REQUEST

ANSWER = "Here:\n```python\nx = 1\n```\n"


def ask(folder, *writes):
    """Each write is a pause in seconds, and the reply file's content after it."""

    async def write():
        for pause, content in writes:
            await anyio.sleep(pause)
            (folder / "task.seed.1.reply.md").write_bytes(content if isinstance(content, bytes) else content.encode())

    async def run():
        async with open_proposer(Settings(model=(f"mailbox/{folder}",)), {}) as proposer:
            if not writes:
                return await proposer.complete(REQUEST, "task/seed/1")
            async with anyio.create_task_group() as group:
                group.start_soon(write)
                return await proposer.complete(REQUEST, "task/seed/1")

    return run_virtually(run())


def test_a_reply_that_comes_after_a_stop_is_taken_on_resuming(tmp_path):
    with pytest.raises(Stopped, match="run the same command again"):
        ask(tmp_path / "box")
    assert (tmp_path / "box/task.seed.1.prompt.md").read_text() == "Be brief.\n\nSay hello.\n"
    (tmp_path / "box/task.seed.1.reply.md").write_text(ANSWER)
    assert ask(tmp_path / "box").text == ANSWER


@pytest.mark.parametrize("open_tasks", [1, 3])
@pytest.mark.parametrize(
    ("kind", "deadline_s", "exit_code"), [("llm", 60, 4), ("both", 60, 0), ("llm", 1800, 0), ("both", 1800, 0)]
)
def test_one_stop_leaves_prompts_for_every_task_of_a_batch(tmp_path, open_tasks, kind, deadline_s, exit_code):
    box, names = tmp_path / "box", ["one", "two", "three"]

    def run(**options):
        options |= {"kind": kind, "concurrency": 2, "time_limit": 100, "llm": LLMSettings(deadline_s=deadline_s)}
        tasks, pool = [make_task(name) for name in names], workers(open_tasks=open_tasks)
        return campaign(
            tmp_path / "out", loops(knobs=False), tasks=tasks, pool=pool, model=(f"mailbox/{box}",), **options
        )

    stopped = run()
    assert sorted(path.name for path in box.iterdir()) == sorted(
        f"{n}.ask.{i}.prompt.md" for n in names for i in (1, 2)
    )
    assert stopped.exit_code == exit_code
    if exit_code:
        assert stopped.elapsed_s < 70  # the later tasks do not wait out the deadline again
        assert {task.error for task in stopped.tasks} == {stopped.message} and "same command again" in stopped.message

    for number, prompt in enumerate(list(box.iterdir())):
        (box / prompt.name.replace("prompt", "reply")).write_text(f"```python\n{kernel(variant=number)}```")
    assert [task.trials.accepted for task in run(trials=2).tasks] == [2, 2, 2]


def test_a_half_written_reply_is_waited_for(tmp_path):
    reply = ask(tmp_path, (1, ""), (100, ANSWER[:5]), (3, ANSWER[:-4]), (40, ANSWER))
    assert (reply.text, reply.finish) == (ANSWER, "stop")


def test_a_reply_that_stays_half_written_is_cut_off(tmp_path):
    assert ask(tmp_path, (1, ANSWER[:-4])).finish == "length"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_replies_saved_on_windows_are_read(tmp_path, encoding):
    text = ANSWER.replace("\n", "\r\n")
    reply = ask(tmp_path, (1, text.encode(encoding)))
    assert (reply.text, reply.finish) == (text, "stop")


def test_an_open_fence_is_seen_whatever_the_line_ends(tmp_path):
    assert ask(tmp_path, (1, ANSWER[:-4].replace("\n", "\r"))).finish == "length"


@pytest.mark.parametrize("extension", ["txt", "py", "MD", "md.txt"])
def test_a_reply_may_have_the_extension_that_its_editor_gave_it(tmp_path, extension):
    (tmp_path / f"task.seed.1.reply.{extension}").write_text(ANSWER)
    assert ask(tmp_path).text == ANSWER


def test_names_stay_apart_and_inside_the_folder():
    names = ["a/b/1", "a.b/1", "a%2Eb/1", "../../x", "é" * 300 + "/1", "é" * 300 + "/2"]
    stems = {stem_of(name) for name in names}
    assert len(stems) == len(names)
    assert all("/" not in stem and len(stem) <= 200 and not stem.startswith(".") for stem in stems)
