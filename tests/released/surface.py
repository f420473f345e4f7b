"""What users' programs can rely on, as plain data. It runs on any release of kopt, so it uses only public names."""

import inspect

import msgspec
import typer

# Their keys are names of tasks, causes or strategies, which differ from run to run.
OPEN_TABLES = ("failures", "tasks", "strategies", "usual_settings")


def flags():
    """Every flag of every command, with whether it takes a value and whether it may be repeated."""
    from kopt.cli import app

    root = typer.main.get_command(app)
    commands = {"kopt": root, **root.commands}
    return {
        f"{name} {flag}": [not getattr(option, "is_flag", False), option.multiple]
        for name, command in commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("-")
    }


def settings():
    """Every setting, by its dotted name, with its default."""
    from kopt.config.settings import Settings

    def walk(table, prefix):
        for name in table.__struct_fields__:
            value = getattr(table, name)
            if isinstance(value, msgspec.Struct):
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, msgspec.json.decode(msgspec.json.encode(value))

    return dict(walk(Settings(), ""))


def parameters():
    """The names of the positional parameters of the Python API, in order."""
    import kopt

    callables = (kopt.optimize, kopt.TritonOptimizer, kopt.TritonOptimizer.run, kopt.TritonOptimizer.save_result)
    return {
        function.__qualname__: [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        ]
        for function in callables
    }


def keys(document, path=""):
    """The path of every key of a JSON document, such as `tasks[].best.latency_ms`."""
    if isinstance(document, list):
        return set().union(*(keys(item, f"{path}[]") for item in document))
    if not isinstance(document, dict):
        return set()
    if path.rpartition(".")[2] in OPEN_TABLES:
        return set()
    return set().union(*({f"{path}.{name}"} | keys(item, f"{path}.{name}") for name, item in document.items()))
