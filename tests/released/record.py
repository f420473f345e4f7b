"""Makes the files in stored/, with real campaigns on the CPU: `PYTHONPATH=CHECKOUT python record.py`.

CHECKOUT is the release, commit 8182d6a. The files stand for what its users have, so they are never made by a later
kopt. Each store is kept as SQL, with placeholders where it named the folder and the processor.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import surface

STORED = Path(__file__).with_name("stored")

GATE = """\
import torch
from gain_of_gate import GAIN


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(width))

    def forward(self, x, gate):
        x = x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + 1e-6)
        return x * self.weight * torch.nn.functional.silu(gate) * GAIN


def get_inputs():
    return [torch.randn(32, 256), torch.randn(32, 256)]


def get_init_inputs():
    return [256]
"""

SCALE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)


def scale(x, factor):
    out = torch.empty_like(x)
    grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)
    scale_kernel[grid](x, out, x.numel(), factor, BLOCK=2)
    return out


def get_inputs():
    return [torch.randn(256, 1024), 3.0]
"""
REPLIES = {
    "scale.seed.1": f"Larger blocks.\n\n```python\n{SCALE.replace('BLOCK=2', 'BLOCK=2048')}```\n",
    "scale.seed.2": f"```python\n{SCALE.replace('BLOCK=2', 'BLOCK=512').replace('* factor', '+ factor')}```\n",
}
COMMON = ["--device", "cpu", "--threads", "1", "--json"]
RUNS = {
    "builtin": ["gate.py", "scale.py", "--trials", "6"],
    "asked": ["scale.py", "--model=mailbox/box", "--proposer=llm", "--concurrency=1", "--set=llm.deadline_s=15"],
}


def kopt(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", "kopt", *arguments], cwd=folder, stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout)


def dump(path, neutral):
    with sqlite3.connect(path) as store:
        for table, column in (("seeds", "seed"), ("first_sources", "source"), ("trials", "edits")):
            for (data,) in store.execute(f"SELECT {column} FROM {table} WHERE {column} IS NOT NULL"):
                text = zlib.decompress(data).decode()
                assert neutral(text) == text, f"{table} names this machine"
        stamps = {name: store.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")}
        return "\n".join([*store.iterdump(), *(f"PRAGMA {name} = {value};" for name, value in stamps.items()), ""])


def record(folder):
    files = {"gate.py": GATE, "gain_of_gate.py": "GAIN = 3\n", "scale.py": SCALE}
    (folder / "box").mkdir()
    for name, text in (files | {f"box/{stem}.reply.md": text for stem, text in REPLIES.items()}).items():
        (folder / name).write_text(text)

    documents = {f"run {out}": kopt(folder, "run", *given, "--out", out, *COMMON) for out, given in RUNS.items()}
    documents |= {
        f"{command} {out}": kopt(folder, command, out, "--json") for out in RUNS for command in ("status", "report")
    }
    documents["compare"] = kopt(folder, "compare", *RUNS, "--json")
    documents["eval"] = kopt(folder, "eval", "scale.py", "builtin/scale/best_operator.py", *COMMON)
    documents["doctor"] = kopt(folder, "doctor", "--json")
    documents["bench"] = kopt(folder, "bench", "--concurrency=1", "--latency=0.01", "--duration=0.3", "--json")
    processor = documents["eval"]["hardware"]["name"]

    def neutral(text):
        return text.replace(str(folder), "@FOLDER@").replace(processor, "@PROCESSOR@")

    for out in RUNS:
        files[f"{out}/campaign.sql"] = dump(folder / out / "campaign.db", neutral)
        for pattern in ("*/best_operator.py", "*/optimization_report.json", "summary.json", "summary.csv"):
            files |= {str(path.relative_to(folder)): path.read_text() for path in (folder / out).glob(pattern)}
    files["surface.json"] = json.dumps(
        {
            "flags": surface.flags(),
            "settings": surface.settings(),
            "parameters": surface.parameters(),
            "keys": {command: sorted(surface.keys(document)) for command, document in documents.items()},
        }
    )
    for name, text in files.items():
        # As .txt, so that no formatter or test collector takes them for the project's code.
        path = STORED / (f"{name}.txt" if name.endswith(".py") else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(neutral(text))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch).resolve())
