"""Every name in backticks under an entry's Symbols must exist in the code that implements the entry."""

import ast
import re
from pathlib import Path

import pytest

from dpxfin.spec import load_formulas
from dpxfin.spec.traceability import trace

REPOSITORY = Path(__file__).resolve().parents[2]
PAGES = sorted({formula.page for formula in load_formulas().values()})
MODULE = '''
MAX_STEPS = 10
class Plan:
    rounds: int
def clip(rows, *, clip_norm):
    """Mentions learning_rate."""
    scale = settings.sample_rate if settings.method == "dp-fedavg" else 1
def add_noise(noise_std):
    unrelated_local = 0
'''


def collect_module_names(source):
    """Return the module's functions, classes, parameters, fields, constants and imports, but no local variable."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.arg(arg=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                names.add(name)
            case ast.Constant(value=str(value)):
                names.add(value)
            case ast.Module(body=body) | ast.ClassDef(body=body):
                assignments = [line for line in body if isinstance(line, ast.Assign | ast.AnnAssign)]
                names |= {name for assignment in assignments for name in collect_variable_names(assignment)}
                names |= {line.name for line in body if isinstance(line, ast.ClassDef)}
    return names


def collect_variable_names(tree):
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def find_unknown_names(symbols, known_names):
    """Return each backticked span that is neither a known name nor an expression of known names."""
    spans = re.findall(r"`([^`]+)`", symbols)
    return [
        span
        for span in spans
        if span not in known_names and not known_names.issuperset(re.findall(r"(?<!\w)[^\W\d][\w-]*", span))
    ]


@pytest.mark.parametrize("page", PAGES)
def test_symbols_name_only_what_the_implementation_defines(page):
    if not (REPOSITORY / "pyproject.toml").exists():
        pytest.skip("needs the repository")
    violations = []
    for formula in (formula for formula in load_formulas().values() if formula.page == page):
        locations, known_names = trace(formula.id).code, set()
        for location in locations:
            known_names |= collect_module_names((REPOSITORY / location.path).read_text(encoding="utf-8"))
            known_names |= collect_variable_names(ast.parse(f"if True:\n {location.source.replace('\n', '\n ')}"))
        if unknown_names := find_unknown_names(formula.symbols, known_names):
            paths = sorted({location.path for location in locations})
            violations.append(f"{formula.id}: {', '.join(unknown_names)} not in {', '.join(paths)}")
    if violations:
        pytest.fail("\n".join(violations), pytrace=False)


def test_find_unknown_names_accepts_parameters_fields_and_constants():
    symbols = "`clip_norm`, `noise_std`, `Plan.rounds`, `MAX_STEPS`, `sample_rate`, `dp-fedavg` and `rows[0]`"
    assert find_unknown_names(symbols, collect_module_names(MODULE)) == []


@pytest.mark.parametrize("span", ["clip_bound", "learning_rate", "unrelated_local", "Plan.steps", "clip(norm)"])
def test_find_unknown_names_rejects_names_that_the_module_does_not_define(span):
    assert find_unknown_names(f"C is `{span}`.", collect_module_names(MODULE)) == [span]
