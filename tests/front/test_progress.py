import io

from rich.console import Console

from kopt.engine.campaign.progress import Progress, TaskProgress
from kopt.engine.phases import QUEUED
from kopt.report.progress import PlainLines, live_view
from kopt.store import Loads, Spend, TrialCounts

SPEND = Spend(3, 900, 0, 100, 0.5)


def searching(name="task", best=1.0):
    return TaskProgress(name, "searching", TrialCounts(5, 2), SPEND, {"eager": 4, "compile": 2}, best, time_left_s=75)


def snapshot(seconds, *tasks):
    return Progress(seconds, tasks, SPEND, Loads(10, 7, pools={"compile": 0.5, "device": 0.93}))


def test_the_live_view_fits_the_screen_and_keeps_names_as_text():
    finished = [TaskProgress(f"done {number}", "done") for number in range(40)]
    console = Console(file=io.StringIO(), width=100)
    console.print(live_view(snapshot(10, *finished, searching("[red]x\x1b[2J")), height=12))
    lines = console.file.getvalue().splitlines()
    assert len(lines) < 12
    assert " ".join(lines[1].split()) == "[red]x\\x1b[2J searching 1 ms 2.00x 4.00x 7 $0.50 1 min 15 s"
    assert "and 35 done" in lines[-3]
    assert "device 93% busy" in lines[-2]


def test_the_set_up_is_shown_by_phase_with_its_time():
    def setting_up(seconds):
        phase, since = ("loading the task", 0) if seconds < 1 else ("building the compile baseline", 1)
        queued = TaskProgress("later", "waiting", phase=QUEUED, phase_s=seconds)
        return Progress(
            seconds, (TaskProgress("big", "waiting", phase=phase, phase_s=seconds - since), queued), Spend(), Loads()
        )

    stream = io.StringIO()
    show = PlainLines(stream)
    for second in range(40):
        show(setting_up(second))
    assert stream.getvalue().splitlines() == [
        "[    3 s] big: building the compile baseline, 2 s",
        "[   30 s] big: building the compile baseline, 29 s",
    ]
    console = Console(file=io.StringIO(), width=100)
    console.print(live_view(setting_up(13), height=12))
    assert "building the compile baseline, 12 s" in console.file.getvalue()


def test_plain_lines_tell_only_news_and_a_heartbeat():
    stream = io.StringIO()
    show = PlainLines(stream)
    for tick in range(160):
        show(snapshot(tick / 4, searching(best=1.0 if tick < 40 else 0.5)))
    lines = stream.getvalue().splitlines()
    assert [int(line[1:6]) for line in lines] == [0, 0, 10, 30, 30]
    assert lines[2].endswith("task: searching, best 500 us (4.00x the strongest baseline), 7 trials, 1 min 15 s left")
