"""Copies definitions out of kopt's own modules, with all that they need, for files that must stand alone.

The modules are read and never imported. One that is copied takes kopt's names with `from kopt... import name`, and
its annotations must hold without `from __future__ import annotations`, which is left behind.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kopt.source.imports import Import, import_block, imports_of
from kopt.source.outline import Statement, bound_by, join, needed_for, outline

PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Extract:
    imports: frozenset[Import]  # from outside kopt
    definitions: tuple[Statement, ...]  # each after those that it needs

    @property
    def blocks(self) -> list[str]:
        """Each import, and then each definition with its comments."""
        imports = [import_block([item]) for item in sorted(self.imports)]
        return imports + [each.text.strip("\n") for each in self.definitions]

    @property
    def statements(self) -> tuple[Statement, ...]:
        return (*outline(import_block(sorted(self.imports))), *self.definitions)

    @property
    def text(self) -> str:
        return f"{import_block(sorted(self.imports))}\n\n\n{join(self.definitions)}".lstrip("\n")


@cache
def extract(module: str, *names: str) -> Extract:
    """These top-level names of a module, such as "kopt.export.runtime.replay"."""
    return extract_all({module: names})


def extract_all(wanted: Mapping[str, Iterable[str]]) -> Extract:
    """Names from several modules. Raises `ValueError` if one is missing, or if a name would have two meanings."""
    imports: set[Import] = set()
    definitions: dict[Statement, str] = {}  # with their modules

    def visit(module: str, names: set[str]) -> None:
        statements = module_statements(module)
        if missing := names - bound_by(statements):
            raise ValueError(f"{module} does not define {', '.join(sorted(missing))}")
        needed = needed_for(names, statements, effects=True)
        used = names.union(*(each.uses for each in needed))
        for item in (item for each in needed for item in imports_of(each.node) if item.binds in used):
            if item.package != PACKAGE.name:
                imports.add(item)
                continue
            if not item.member:
                raise ValueError(f"{module} is copied, so it must take names from {item.module} with `from`")
            visit(item.module, {item.member})
            if item.alias:
                definitions[_alias(item)] = item.module
        definitions.update({each: module for each in needed if not each.is_import})

    for module, names in wanted.items():
        visit(module, set(names))
    _refuse_clashes(imports, definitions)
    return Extract(frozenset(imports), tuple(definitions))


def split_off_imported(sources: Iterable[str], packages: Iterable[str]) -> tuple[Extract, list[str]]:
    """The definitions that the sources take from these packages of kopt, and each source without those imports."""
    prefixes = tuple(f"{package}." for package in packages)
    wanted: dict[str, list[str]] = {}
    texts = []
    for source in sources:
        rest = []
        for statement in outline(source):
            items = [
                item for item in imports_of(statement.node) if item.member and f"{item.module}.".startswith(prefixes)
            ]
            for item in items:
                wanted.setdefault(item.module, []).append(item.member)
            rest += [_alias(item) for item in items if item.alias] if items else [statement]
        texts.append(join(rest))
    return extract_all(wanted), texts


@cache
def module_statements(module: str) -> tuple[Statement, ...]:
    path = PACKAGE.parent.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return outline(path.read_text(encoding="utf-8"))


@cache
def _alias(item: Import) -> Statement:
    return outline(f"{item.alias} = {item.member}")[0]


def _refuse_clashes(imports: set[Import], definitions: dict[Statement, str]) -> None:
    bindings = [(item.binds, item.target) for item in imports]
    bindings += [(name, module) for statement, module in definitions.items() for name in statement.binds]
    homes: dict[str, str] = {}
    for name, home in bindings:
        if homes.setdefault(name, home) != home:
            raise ValueError(f"`{name}` comes from both {homes[name]} and {home}; rename one")
