"""MkDocs hooks that add the specification and the changelog, which are outside docs/, to the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from dpxfin.spec import load_formulas
from dpxfin.validation.reporting.svg import render_equations

ROOT = Path(__file__).resolve().parents[2]
SPEC_PAGES = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("spec/*.md"))]


def on_config(config: MkDocsConfig) -> None:
    """List the specification's pages in the navigation."""
    config.nav.append({"Specification": SPEC_PAGES})


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add each outside page at its path relative to the repository's root."""
    for path in ["CHANGELOG.md", *SPEC_PAGES]:
        files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Adapt the links that enter or leave docs/, which is the site's root, and typeset the equations as SVG."""
    if page.file.generated_by is None:
        return re.sub(r"\]\(\.\./((?:\.\./)*(?:spec/|CHANGELOG\.md))", r"](\1", markdown)
    for formula in load_formulas().values():
        if page.file.src_uri == f"spec/{formula.page}":
            for latex, svg in zip(formula.equations, render_equations(formula), strict=True):
                markdown = markdown.replace(f"\n$${latex}$$", f'\n\n<div class="equation">{svg}</div>\n')
    return re.sub(r"\]\(((?:\.\./)?)docs/", r"](\1", markdown)
