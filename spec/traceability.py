"""Traceability from each formula to its code and tests, parsed from the source without importing it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from textwrap import dedent

from dpxfin.spec import Formula, load_formulas

__all__ = ["FormulaTrace", "Location", "list_gaps", "trace", "trace_formulas"]

# The repository's directories that install as subpackages. Everything else in the package comes from app/.
PACKAGE_DIRECTORIES = (
    "spec",
    "mechanisms",
    "accounting",
    "reference",
    "runtime",
    "datasets",
    "models",
    "federation",
    "releases",
    "deployment",
    "graph",
    "validation",
    "tests",
)
_KINDS = ("implements", "verifies")


@dataclass(frozen=True)
class Location:
    """An annotated function or class.

    Attributes:
        path: The file's path in the repository.
        line: The line of the `def` or `class` statement.
        name: The qualified name.
        source: The source text, with its decorators.
    """

    path: str
    line: int
    name: str
    source: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


@dataclass(frozen=True)
class FormulaTrace:
    """A `formula`, with the locations of the `code` that implements it and the `tests` that verify it."""

    formula: Formula
    code: tuple[Location, ...]
    tests: tuple[Location, ...]


@dataclass(frozen=True)
class Annotation:
    """One id in an `implements` or `verifies` decorator. `id` is None if it is not a string literal."""

    kind: str
    id: str | None
    location: Location


@cache
def trace_formulas() -> Mapping[str, FormulaTrace]:
    """Return every formula's trace by id, in page order."""
    return link_formulas(load_formulas(), _load_annotations())


def trace(formula_id: str) -> FormulaTrace:
    """Find the code and the tests of one formula.

    Args:
        formula_id: The id, in any letter case.

    Raises:
        ValueError: No formula has this id.
    """
    normalized_id = formula_id.strip().upper()
    if normalized_id not in load_formulas():
        similar_ids = get_close_matches(normalized_id, load_formulas(), n=3, cutoff=0.5)
        hint = f" Did you mean {' or '.join(similar_ids)}?" if similar_ids else ""
        raise ValueError(f"No formula has the id {formula_id!r}.{hint} `dpxfin trace` lists them all.")
    return trace_formulas()[normalized_id]


def list_gaps() -> tuple[str, ...]:
    """Return a message for each formula without code or a test, and for each annotation with an unknown id."""
    return tuple(find_gaps(load_formulas(), _load_annotations()))


def link_formulas(formulas_by_id: Mapping[str, Formula], annotations: Iterable[Annotation]) -> dict[str, FormulaTrace]:
    """Group `annotations` into one trace for each of `formulas_by_id`."""
    locations: dict[tuple[str | None, str], tuple[Location, ...]] = {}
    for annotation in annotations:
        locations[annotation.id, annotation.kind] = (
            *locations.get((annotation.id, annotation.kind), ()),
            annotation.location,
        )
    return {
        key: FormulaTrace(formula, locations.get((key, "implements"), ()), locations.get((key, "verifies"), ()))
        for key, formula in formulas_by_id.items()
    }


def find_gaps(formulas_by_id: Mapping[str, Formula], annotations: tuple[Annotation, ...]) -> Iterator[str]:
    """Yield the messages of `list_gaps` for these formulas and annotations."""
    for key, entry in link_formulas(formulas_by_id, annotations).items():
        if not entry.code:
            yield f'spec/{entry.formula.page}: {key} has no code. Mark it with @implements("{key}").'
        if not entry.tests:
            yield f'spec/{entry.formula.page}: {key} has no test. Mark one with @verifies("{key}").'
    for annotation in annotations:
        prefix = f"{annotation.location}: @{annotation.kind} on {annotation.location.name}"
        if annotation.id is None:
            yield f"{prefix} needs its ids as string literals."
        elif annotation.id not in formulas_by_id:
            yield f"{prefix} names the unknown id {annotation.id}."


def get_source_root() -> Path:
    """Return the directory of the running source: the repository, or the installed package."""
    # A strict editable install is a tree of links, which resolve to the repository.
    return Path(__file__).resolve().parents[1]


def find_source_files(root: Path) -> dict[str, Path]:
    """Return the Python files under `root`, which is the repository or the installed package, by repository path."""
    installed = (root / "__init__.py").exists()
    files = {}
    for directory in [root] if installed else [root / name for name in ("app", *PACKAGE_DIRECTORIES)]:
        for file in directory.rglob("*.py"):
            path = file.relative_to(root)
            files[("app" / path if installed and path.parts[0] not in PACKAGE_DIRECTORIES else path).as_posix()] = file
    return dict(sorted(files.items()))


def read_annotations(root: Path) -> tuple[Annotation, ...]:
    """Parse the annotations under `root`, which is the repository or the installed package."""
    return tuple(
        annotation
        for path, file in find_source_files(root).items()
        for annotation in _parse_annotations(path, file.read_text(encoding="utf-8"))
    )


@cache
def _load_annotations() -> tuple[Annotation, ...]:
    return read_annotations(get_source_root())


def _parse_annotations(path: str, text: str) -> Iterator[Annotation]:
    if not any(kind in text for kind in _KINDS):
        return
    lines = text.split("\n")
    for name, node in _walk_definitions(ast.parse(text, path)):
        for call in node.decorator_list:
            if isinstance(call, ast.Call) and (kind := ast.unparse(call.func).rpartition(".")[2]) in _KINDS:
                source = dedent("\n".join(lines[node.decorator_list[0].lineno - 1 : node.end_lineno]))
                ids = [str(argument.value) if isinstance(argument, ast.Constant) else None for argument in call.args]
                for formula_id in ids or [None]:
                    yield Annotation(kind, formula_id, Location(path, node.lineno, name, source))


def _walk_definitions(
    parent: ast.AST, prefix: str = ""
) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + node.name, node
            yield from _walk_definitions(node, f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):  # an expression holds no definition, and most nodes are expressions
            yield from _walk_definitions(node, prefix)
