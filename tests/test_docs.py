"""The manual's examples, links and generated pages, the docstrings' examples, and the examples of version 0.1.0.

tests/stored/docs-0.1.0 holds the code blocks of each released page that has a Python example. Never edit them.
"""

import doctest
import re
import runpy
import shlex
import tomllib
from importlib import import_module
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from dpxfin.api.config import load_settings
from dpxfin.cli import app
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate

ROOT = Path(__file__).resolve().parents[1]
MARKDOWN = MarkdownIt().enable("table")
SLOW_COMMANDS = {"validate", "reproduce", "deploy"}


def list_pages(*patterns):
    return sorted(path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern))


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def list_code_blocks(page):
    return [(token.info, token.content) for token in MARKDOWN.parse(read_page(page)) if token.type == "fence"]


def parse_commands(shell_code):
    lines = re.findall(r"^dpxfin (.+)$", shell_code.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def is_slow_block(language, code):
    return language == "sh" and any(arguments[0] in SLOW_COMMANDS for arguments in parse_commands(code))


def list_fast_examples(page):
    return [
        (language, code)
        for language, code in list_code_blocks(page)
        if language in ("python", "pycon", "toml")
        or (language == "sh" and parse_commands(code) and not is_slow_block(language, code))
    ]


def run_command(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)


def run_examples(examples, page):
    """Run the code blocks in order, in the current directory and with one namespace."""
    assert examples
    namespace = {}
    for language, code in examples:
        if language == "sh":
            for arguments in parse_commands(code):
                run_command(arguments)
        elif language == "toml":
            load_settings(tomllib.loads(code))
        elif code.startswith(">>> "):
            test = doctest.DocTestParser().get_doctest(code, namespace, page, page, 0)
            assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False).failed == 0
            namespace = test.globs
        else:
            if "flwr" in code:
                pytest.importorskip("flwr")
            exec(code, namespace)


def list_anchors(path):
    """Return the headings' anchors as GitHub derives them. `make docs` checks those of the site."""
    tokens = MARKDOWN.parse(path.read_text(encoding="utf-8"))
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(path):
    inline_tokens = [
        child for token in MARKDOWN.parse(path.read_text(encoding="utf-8")) for child in token.children or ()
    ]
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline_tokens)):
        url = urlsplit(link)
        target = path.parent / url.path if url.path else path
        if not url.scheme and not (target.is_file() and (not url.fragment or url.fragment in list_anchors(target))):
            yield link


def read_setup_arguments():
    with mock.patch("setuptools.setup") as setup, pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        runpy.run_path("setup.py")
    return setup.call_args.kwargs


def list_source_files(pattern):
    """Return each matching file outside tests/, with the name of the module that it installs as."""
    directories = [path.parent for path in sorted(ROOT.glob("*/__init__.py")) if path.parent.name != "tests"]
    for path in (path for directory in directories for path in sorted(directory.rglob(pattern))):
        name = ".".join(["dpxfin", *path.relative_to(ROOT).with_suffix("").parts])
        yield path, name.replace("dpxfin.app.", "dpxfin.").removesuffix(".__init__")


PAGES = list_pages("*.md", "docs/**/*.md", "spec/*.md")
# The reference's examples are the docstrings' own.
MANUAL_PAGES = [page for page in PAGES if not page.startswith(("docs/reference/", "spec/"))]
RELEASED_PAGES = list_pages("tests/stored/docs-0.1.0/*.txt")
DOCTEST_MODULES = [name for path, name in list_source_files("*.py") if ">>> " in path.read_text(encoding="utf-8")]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in MANUAL_PAGES if list_fast_examples(page)])
def test_page_examples_run(page):
    run_examples(list_fast_examples(page), page)


@pytest.mark.parametrize("page", RELEASED_PAGES)
def test_released_examples_still_run(page):
    run_examples(list_fast_examples(page), page)


def test_collection_finds_nested_and_released_pages():
    assert {"README.md", "docs/guides/auditor.md"} <= {page for page in MANUAL_PAGES if list_fast_examples(page)}
    assert len(RELEASED_PAGES) == 16
    assert {"dpxfin.api.budgeting", "dpxfin.mechanisms.clipping"} <= set(DOCTEST_MODULES)


def test_no_example_is_outside_tested_code_block():
    for page in MANUAL_PAGES:
        assert "code_block" not in {token.type for token in MARKDOWN.parse(read_page(page))}, page
        assert {language for language, _ in list_code_blocks(page)} <= {"sh", "python", "pycon", "toml", "text"}, page


@pytest.mark.parametrize(
    ("example", "error_type"),
    [
        (("pycon", ">>> 1 + 1\n3\n"), AssertionError),
        (("sh", "dpxfin verify missing\n"), AssertionError),
        (("toml", "epsilno = 1\n"), ValueError),
        (("python", "from dpxfin import missing\n"), ImportError),
    ],
    ids=["pycon", "sh", "toml", "python"],
)
def test_example_runner_rejects_wrong_example(example, error_type):
    with pytest.raises(error_type):
        run_examples([example], "control")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in MANUAL_PAGES if any(is_slow_block(*block) for block in list_code_blocks(page))]
)
def test_slow_commands_run_in_quick_form(page):
    blocks = [code for language, code in list_code_blocks(page) if is_slow_block(language, code)]
    for arguments in parse_commands("".join(blocks)):
        for name in (argument for argument in arguments if argument.endswith((".csv", ".txt"))):
            write_simulated_input(Path(name), arguments)
        if arguments[0] in ("validate", "reproduce"):
            arguments = [*re.sub(r" --(rows|seeds) \d+| --quick", "", " ".join(arguments)).split(), "--quick"]
        run_command(arguments)


def write_simulated_input(path, arguments):
    """Replace a public data file, which the project may not carry, with simulated rows."""
    simulation = simulate(20_000, seed=0, prevalence=0.05)
    if path.suffix == ".txt":
        simulation.write_patterns(path, overwrite=True)
    elif "--label" in arguments:
        label = arguments[arguments.index("--label") + 1]
        simulation.to_frame().iloc[:, 5:].rename(columns={"Is Laundering": label}).rename_axis("ID").to_csv(path)
    else:
        simulation.write(path, overwrite=True)


@pytest.mark.parametrize("module", DOCTEST_MODULES)
def test_docstring_examples_run(module):
    failed_count, attempted_count = doctest.testmod(import_module(module), optionflags=doctest.ELLIPSIS)
    assert attempted_count > failed_count == 0


def test_links_resolve_to_files_and_anchors():
    assert [(page, link) for page in PAGES for link in find_broken_links(ROOT / page)] == []


def test_link_check_rejects_missing_file_and_anchor(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](page.md#a-title) [c](#other) [d](missing.md) ![e](missing.png)")
    assert list(find_broken_links(page)) == ["#other", "missing.md", "missing.png"]


def test_pages_named_in_source_exist():
    sources = [path for path, _ in list_source_files("*.py")] + sorted(ROOT.glob("spec/*.md"))
    pages = {page for path in sources for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert pages
    assert pages <= set(PAGES)


def test_reference_pages_are_current():
    pytest.importorskip("flwr")
    expected = runpy.run_path(str(ROOT / "docs/tools/generate_reference.py"))["render_pages"]()
    actual = {Path(page).name: read_page(page) for page in list_pages("docs/reference/*.md")}
    outdated = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    assert outdated == [], "run .venv/bin/python docs/tools/generate_reference.py"


def test_data_guide_lists_every_data_setting():
    assert [name for name in DataSettings.model_fields if f"`{name}`" not in read_page("docs/guides/data.md")] == []


def test_architecture_page_lists_every_make_target():
    targets = set(re.search(r"^\.PHONY:(.+)$", read_page("Makefile"), re.MULTILINE)[1].split()) - {"environment"}
    assert set(re.findall(r"`make ([\w-]+)`", read_page("docs/concepts/architecture.md"))) == targets


def test_wheel_lists_every_package():
    source_packages = {name.rpartition(".")[0] for path, name in list_source_files("*.py") if path.stem != "__init__"}
    assert "dpxfin.mechanisms" in source_packages
    assert source_packages <= set(read_setup_arguments()["packages"])
