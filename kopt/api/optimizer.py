"""`kopt.TritonOptimizer`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec

from kopt.api.session import default_folder
from kopt.api.single import run_one, settings_from
from kopt.errors import InputError
from kopt.report.results import to_json
from kopt.source.functions import with_function_as_module
from kopt.source.tasks import load_task
from kopt.store import write_atomically

ALGORITHMS = {
    "de": "de",
    "differential_evolution": "de",
    "ga": "ga",
    "genetic_algorithm": "ga",
    "para": "hill",
    "para_evoluter": "hill",
}


class TritonOptimizer:
    """Evolves one task file with differential evolution, a genetic algorithm or parallel hill climbing.

    `settings` are those of `kopt run`, such as `model=`, `device=` or `time_limit=`.
    """

    def __init__(
        self,
        algo_choice: str = "DE",
        use_maco: bool | None = None,
        baseline_code_path: str | os.PathLike[str] | None = None,
        max_generations: int | None = None,
        population_size: int | None = None,
        *,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        if baseline_code_path is None:
            raise InputError("TritonOptimizer needs baseline_code_path, the file to optimise")
        if str(algo_choice).lower() not in ALGORITHMS:
            choices = "DE, GA, Para, differential_evolution, genetic_algorithm or para_evoluter"
            raise InputError(f"algo_choice must be {choices}, not {algo_choice!r}")
        named = {"maco": use_maco, "generations": max_generations, "population": population_size}
        given = {"strategy": ALGORITHMS[algo_choice.lower()]} | named | settings
        chosen = settings_from(given, tasks=[baseline_code_path])
        self._settings = msgspec.structs.replace(chosen, out=chosen.out if settings.get("out") else None)
        self._task = with_function_as_module(load_task(Path(baseline_code_path), self._settings))
        self._progress = progress
        self.out = default_folder(self._settings).absolute()

    def run(self) -> tuple[str, dict[str, Any]]:
        """The text of best_operator.py, and the report. Running again resumes the campaign in `self.out`."""
        return run_one(self._task, self._settings, self.out, self._progress)

    def save_result(
        self, best_code: str, report: dict[str, Any], save_path: str | os.PathLike[str] = "results/"
    ) -> Path:
        """Write best_operator.py, optimization_report.json and the plots in a folder, and return the folder."""
        folder = Path(save_path).expanduser()
        write_atomically(folder / "best_operator.py", best_code)
        write_atomically(folder / "optimization_report.json", to_json(report))
        for plot in (self.out / self._task.name).glob("*.png"):
            write_atomically(folder / plot.name, plot.read_bytes())
        return folder
