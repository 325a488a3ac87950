import subprocess
import sys
from pathlib import Path

import pytest

from dpxfin.spec import load_formulas, parse_page
from dpxfin.spec.traceability import PACKAGE_DIRECTORIES, find_gaps, link_formulas, list_gaps, read_annotations, trace

REPOSITORY = Path(__file__).resolve().parents[2]
ENTRY = "## {} Title\n$$x$$\n- **Source:** s\n- **Symbols:** s\n- **Assumptions:** a\n"
FORMULAS = {formula.id: formula for formula in parse_page("page.md", ENTRY.format("ABC-1") + ENTRY.format("ABC-2"))}
ANNOTATED_SOURCE = '''raise SystemExit("never imported")
class Clipper:
    """Quoting @implements("ABC-9") marks nothing."""
    @staticmethod
    @spec.implements("ABC-1", "ABC-2")
    def clip():
        return 1
'''


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def test_every_formula_has_code_and_tests_and_every_annotation_has_formula():
    assert load_formulas()
    assert not list_gaps(), "\n".join(list_gaps())


def test_trace_points_to_definition_line():
    (code,) = trace(" sta-11 ").code
    assert (code.path, code.name) == ("validation/statistics/tost.py", "holm")
    assert (REPOSITORY / code.path).read_text(encoding="utf-8").split("\n")[code.line - 1].startswith("def holm(")
    assert "test_holm_equals_statsmodels" in [test.name for test in trace("STA-11").tests]


def test_trace_suggests_similar_ids():
    with pytest.raises(ValueError, match=r"'sta11'.*Did you mean STA-11"):
        trace("sta11")


@pytest.mark.parametrize("app", ["app/", ""], ids=["repository", "installed"])
def test_locations_use_repository_paths_in_either_layout(tmp_path, app):
    write_files(
        tmp_path,
        {f"{app}__init__.py": "", f"{app}api/train.py": ANNOTATED_SOURCE, "mechanisms/clipping.py": ANNOTATED_SOURCE},
    )
    code = link_formulas(FORMULAS, read_annotations(tmp_path))["ABC-2"].code
    assert [str(location) for location in code] == ["app/api/train.py:6", "mechanisms/clipping.py:6"]
    assert code[0].name == "Clipper.clip"
    assert code[0].source == '@staticmethod\n@spec.implements("ABC-1", "ABC-2")\ndef clip():\n    return 1'


def test_find_gaps_reports_each_kind(tmp_path):
    write_files(
        tmp_path,
        {
            "models/m.py": '@implements("ABC-1", "ABC-7", NAME)\ndef f(): ...',
            "tests/test_m.py": '@verifies("ABC-2")\ndef test_f(): ...',
        },
    )
    actual_gaps = list(find_gaps(FORMULAS, read_annotations(tmp_path)))
    expected = ["ABC-1 has no test", "ABC-2 has no code", "unknown id ABC-7", "string literals"]
    assert all(fragment in gap for fragment, gap in zip(expected, actual_gaps, strict=True))


def test_every_installed_directory_is_searched():
    if not (REPOSITORY / "pyproject.toml").exists():
        pytest.skip("needs the repository")
    assert {path.parent.name for path in REPOSITORY.glob("*/__init__.py")} | {"tests"} == {"app", *PACKAGE_DIRECTORIES}


def test_tracing_imports_no_traced_code():
    code = "import sys; from dpxfin.spec.traceability import trace_formulas; trace_formulas(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in loaded if name.startswith(("dpxfin.", "numpy"))} == {
        "dpxfin.spec",
        "dpxfin.spec.traceability",
    }
