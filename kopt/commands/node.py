"""`kopt node`."""

import os
from unittest import mock

import typer

# Ray can take a GPU's device file for a TPU's, and then asks a cloud's metadata address about it.
EVERY_NODE = ('--resources={"TPU": 0}',)
HEAD = ("--disable-usage-stats", "--include-dashboard=false", "--no-monitor")


def node(context: typer.Context) -> None:
    """Start a Ray node for `kopt run --ray`, which reports nothing to anyone.

    It takes the flags of `ray start`: --head --port 6379 on the first machine, --address FIRST:6379 on the others.
    """
    from kopt.engine.pools.ray import require_ray

    require_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray.scripts.scripts import start

    # No flag keeps Ray from starting this process, which probes clouds' metadata addresses and sends one report.
    with mock.patch("ray._private.node.Node.start_api_server"):
        start.main([*EVERY_NODE, *(HEAD if "--head" in context.args else ()), *context.args], "kopt node")
