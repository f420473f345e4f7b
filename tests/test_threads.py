"""Campaigns may run in several threads of one process, as those of `kopt bench` do."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

from kopt.engine.search.knobs import structure_of
from tests.engine.fakes import kernel


def test_sources_are_analysed_in_many_threads_at_once():
    sources = [kernel(1.0, variant=number) for number in range(600)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    gc.callbacks.append(lambda *_: None)  # Python code in a collection lets threads switch in the middle of a parse
    try:
        with ThreadPoolExecutor(8) as threads:
            structures = list(threads.map(structure_of, sources))
    finally:
        gc.callbacks.pop()
        sys.setswitchinterval(interval)
    assert structures == [structure_of(source) for source in sources]
