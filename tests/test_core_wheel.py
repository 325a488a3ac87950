"""The core wheel's metadata follows the full package's. `make wheel-check` installs and runs it."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
FULL, CORE = (
    tomllib.loads((ROOT / path / "pyproject.toml").read_text())["project"] for path in (".", "packaging/core")
)


def list_imported_libraries(directory):
    for node in (node for path in directory.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from {module.partition(".")[0] for module in modules} - {"dpxfin", *sys.stdlib_module_names}


def test_version_and_requirements_equal_those_of_the_full_package():
    assert (CORE["version"], CORE["requires-python"]) == (FULL["version"], FULL["requires-python"])
    assert set(CORE["dependencies"]).union(*CORE["optional-dependencies"].values()) <= set(FULL["dependencies"])


def test_requirements_are_exactly_the_libraries_that_the_core_imports():
    directories, distributions = ("spec", "mechanisms", "accounting", "reference"), packages_distributions()
    libraries = {library for name in directories for library in list_imported_libraries(ROOT / name)}
    actual = {distributions[library][0].replace("_", "-") for library in libraries}
    assert actual == {Requirement(line).name for line in CORE["dependencies"]}
