"""The formulas, each under a stable id, and the decorators that tie code and tests to them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Protocol

__all__ = ["Formula", "implements", "load_formulas", "verifies"]

_HEADING = re.compile(r"^## ([A-Z]+-[A-Z]?\d+) (.+)$", re.MULTILINE)
_EQUATION = re.compile(r"^\$\$(.+?)\$\$$", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"^- \*\*(\w+):\*\* (.*(?:\n  .*)*)", re.MULTILINE)


class _IdentityDecorator(Protocol):
    def __call__[Target](self, target: Target, /) -> Target: ...


@dataclass(frozen=True)
class Formula:
    """One entry of the specification. A field that the entry omits is empty.

    Attributes:
        id: The stable id, such as "DPX-6".
        title: The entry's heading.
        page: The name of its Markdown file.
        equations: Its equations, in LaTeX.
        source: Where the formula is published.
        symbols: Each symbol, and the name that it has in the code.
        assumptions: What must hold.
        proof: The argument, for a mechanism.
        departures: How the code differs from the source.
    """

    id: str
    title: str
    page: str
    equations: tuple[str, ...]
    source: str
    symbols: str
    assumptions: str
    proof: str = ""
    departures: str = ""


def implements(*ids: str) -> _IdentityDecorator:
    """Annotate a function or class as the implementation of the formulas `ids`, which must be string literals."""
    return lambda target: target


def verifies(*ids: str) -> _IdentityDecorator:
    """Annotate a test as evidence for the formulas `ids`, which must be string literals."""
    return lambda target: target


@cache
def load_formulas() -> Mapping[str, Formula]:
    """Return every formula by id, in page order.

    Raises:
        ValueError: Two entries have the same id.
    """
    formulas_by_id: dict[str, Formula] = {}
    for page in sorted(files(__name__).iterdir(), key=lambda path: path.name):
        if page.name.endswith(".md"):
            for formula in parse_page(page.name, page.read_text(encoding="utf-8")):
                if formulas_by_id.setdefault(formula.id, formula) is not formula:
                    raise ValueError(
                        f"{page.name}: the id {formula.id} is already used in {formulas_by_id[formula.id].page}"
                    )
    return formulas_by_id


def parse_page(page_name: str, text: str) -> list[Formula]:
    """Return the formulas in the Markdown `text` of the page `page_name`."""
    parts = _HEADING.split(text)[1:]
    entries = []
    for formula_id, title, remainder in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        body = remainder.split("\n## ")[0]
        equations = tuple(" ".join(equation.split()) for equation in _EQUATION.findall(body))
        fields = {key.lower(): " ".join(value.split()) for key, value in _FIELD.findall(body)}
        entries.append(Formula(formula_id, title, page_name, equations, **fields))
    return entries
