import json
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

import dpxfin
from dpxfin.accounting.queries import Count, PrivacyBudget
from dpxfin.releases import provenance
from dpxfin.releases.card import build_release_card
from dpxfin.releases.manifest import format_checksums
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.spec import verifies

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def release(finished_run, tmp_path):
    return shutil.copytree(finished_run.release, tmp_path / "copy")


def rewrite_release(release, edit_statement=lambda statement: None, edit_card=lambda card: card):
    statement = json.loads((release / "privacy.json").read_text())
    edit_statement(statement)
    (release / "privacy.json").write_text(json.dumps(statement))
    card = build_release_card(PrivacyStatement.model_validate_json(json.dumps(statement))).format_text()
    (release / "privacy-card.txt").write_text(edit_card(" ".join(card.split())))
    files = {path.relative_to(release).as_posix(): path.read_bytes() for path in release.rglob("*") if path.is_file()}
    (release / "SHA256SUMS").write_bytes(format_checksums(files))


def test_release_records_code_columns_and_mu(cli, finished_run):
    statement, card = finished_run.privacy, (finished_run.release / "privacy-card.txt").read_text()
    assert statement.provenance.code.libraries["numpy"] == np.__version__
    assert {feature.name: feature.columns for feature in statement.provenance.features}["Same bank"] == (
        "From Bank",
        "To Bank",
    )
    assert statement.provenance.code.source_sha256 in card
    assert (0.6 < statement.gdp.mu < 0.9, statement.gdp.delta_slack) == (True, 1e-8)
    assert "a factor of 54." in " ".join(card.split())
    assert "Trade-off curve" in (finished_run.path / "internal/report.html").read_text()
    assert dpxfin.verify(finished_run.release).code_differences == ()
    assert "ran the code that the release records" in cli("verify", finished_run.release).stdout


def test_verify_passes_other_code_and_names_each_difference(cli, release):
    def edit_code(statement):
        statement["provenance"]["code"].update(source_sha256="0" * 64)
        statement["provenance"]["code"]["libraries"].update(numpy="1.0")

    rewrite_release(release, edit_code)
    result = dpxfin.verify(release)
    assert result.passed
    assert [difference.split(" is ")[0] for difference in result.code_differences] == ["source digest", "numpy"]
    assert "ran other code" in cli("verify", release).stdout


def test_release_without_provenance_verifies_and_says_so(cli):
    stored = ROOT / "tests/stored/format-1/mlp"
    assert (dpxfin.verify(stored).passed, dpxfin.verify(stored).code_differences) == (True, None)
    assert "does not record which code" in cli("verify", stored).stdout


@verifies("ACC-30")
@pytest.mark.parametrize("change", [{"mu": 0.5}, {"delta_slack": 0.0}, {"delta_slack": 1e-12}])
def test_verify_rejects_an_understated_gdp_bound(release, change):
    rewrite_release(release, lambda statement: statement["gdp"].update(change))
    (problem,) = dpxfin.verify(release).problems
    assert "μ" in problem


@pytest.mark.parametrize("edit", [("μ = 0.", "μ = 0.0"), ("factor of 54", "factor of 5"), ("digest ", "digest 0")])
def test_verify_rejects_an_edited_card(release, edit):
    rewrite_release(release, edit_card=lambda card: card.replace(*edit))
    assert dpxfin.verify(release).problems == ("privacy-card.txt does not have the figures of privacy.json",)


def test_source_digest_follows_the_source_but_not_its_layout(tmp_path):
    def compute_digest(name, files):
        for path, content in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_bytes(content)
        return provenance.compute_source_digest(tmp_path / name)

    expected = compute_digest("checkout", {"app/__init__.py": b"", "mechanisms/a.py": b"x\n", "tests/t.py": b""})
    assert compute_digest("installed", {"__init__.py": b"", "mechanisms/a.py": b"x\r\n"}) == expected
    assert compute_digest("edited", {"__init__.py": b"", "mechanisms/a.py": b"y\n"}) != expected
    assert compute_digest("renamed", {"__init__.py": b"", "mechanisms/b.py": b"x\n"}) != expected


def test_documented_command_lists_the_files_of_the_digest():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a checkout")
    (command,) = (line for line in (ROOT / "docs/guides/auditor.md").read_text().splitlines() if "git ls-files" in line)
    listing = command.split(" | ")[0].replace("ls-files", "ls-files --cached --others --exclude-standard")
    paths = sorted(subprocess.check_output(listing, shell=True, cwd=ROOT, text=True).split())
    lines = "".join(f"{sha256((ROOT / path).read_bytes()).hexdigest()}  {path}\n" for path in paths)
    assert sha256(lines.encode()).hexdigest() == provenance.compute_source_digest(ROOT)


def test_release_verifies_with_a_pure_query_on_its_ledger(payments_file, tmp_path):
    budget = PrivacyBudget(tmp_path / "ledger/bank-1.jsonl", epsilon=1, unit="transaction")
    Count(epsilon=0.5).release([True], budget=budget)
    run = dpxfin.train(payments_file, out=tmp_path / "run", epsilon=4, config={"rounds": 6}, ledger=tmp_path / "ledger")
    result = dpxfin.verify(run.release)
    assert (result.problems, result.claims.ledger.epsilon) == ((), pytest.approx(4.5, abs=0.01))
