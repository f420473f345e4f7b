"""How long the reports of one task take to write, and how large they are, after many trials.

python -m benchmarks.report_scale
"""

import tempfile
import time
from pathlib import Path

from kopt.report import write_reports
from tests.front.campaigns import write_campaign

if __name__ == "__main__":
    for trials in (100, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            out = write_campaign(Path(scratch), {"task": 1.0}, trials=trials)
            start = time.process_time()
            write_reports(out)
            seconds = time.process_time() - start
            page, report = (out / name for name in ("report.html", "task/optimization_report.json"))
            sizes = f"page {page.stat().st_size // 1000} kB, JSON {report.stat().st_size // 1000} kB"
            print(f"{trials:>7,} trials: {seconds:.2f} s of CPU time, {sizes}")
