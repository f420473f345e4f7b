import io

from rich.console import Console

from kopt.engine.campaign.progress import Progress, TaskProgress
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


def test_plain_lines_tell_only_news_and_a_heartbeat():
    stream = io.StringIO()
    show = PlainLines(stream)
    for tick in range(160):
        show(snapshot(tick / 4, searching(best=1.0 if tick < 40 else 0.5)))
    lines = stream.getvalue().splitlines()
    assert [int(line[1:6]) for line in lines] == [0, 0, 10, 30, 30]
    assert lines[2].endswith("task: searching, best 500 us (4.00x the strongest baseline), 7 trials, 1 min 15 s left")
