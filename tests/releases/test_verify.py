import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpxfin
from dpxfin.accounting import Ledger, parse_ledger
from dpxfin.releases import verification
from dpxfin.releases.card import build_release_card
from dpxfin.releases.manifest import format_checksums
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.spec import verifies

FILES = ["SHA256SUMS", "model.safetensors", "privacy.json", "privacy-card.txt", "ledger/bank-2.jsonl"]


@pytest.fixture
def release(finished_run, tmp_path):
    return shutil.copytree(finished_run.release, tmp_path / "copy")


def rewrite_statement(release, statement):
    (release / "privacy.json").write_text(json.dumps(statement))
    files = {path.relative_to(release).as_posix(): path.read_bytes() for path in release.rglob("*") if path.is_file()}
    (release / "SHA256SUMS").write_bytes(format_checksums(files))


def understate_epsilon(release):
    statement = json.loads((release / "privacy.json").read_text())
    for bank in statement["banks"]:
        path = release / f"ledger/{bank['name']}.jsonl"
        state, forged = parse_ledger(path.read_text(), source=""), Ledger(None, bank["name"])
        forged.reserve(replace(state.reservations[statement["run"]], epsilon=3.9))
        for charge in state.charges[statement["run"]].values():
            forged.charge(charge.run, charge.step, charge.event, charge.digest)
        path.write_text(forged.text())
        bank["epsilon"] = statement["ledger"]["epsilon"] = 3.9
        statement["ledger"]["heads"][bank["name"]] = forged.head
    (release / "privacy-card.txt").write_text(
        build_release_card(PrivacyStatement.model_validate_json(json.dumps(statement))).format_text()
    )
    rewrite_statement(release, statement)


@verifies("TRN-14")
def test_verify_passes_release_alone_and_states_limits(cli, release):
    result = cli("verify", release)
    assert result.exit_code == 0
    assert "cannot show that the noise was really added" in " ".join(result.stdout.split())
    bank = json.loads(cli("verify", release, "--json").stdout)["banks"][0]
    assert bank["bracket"][0] < bank["recomputed"] == bank["claimed"] < bank["bracket"][1]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["remove", "empty", "cut", "last line", "append"])
def test_verify_names_damaged_file(cli, release, name, damage):
    content = (release / name).read_bytes()
    (release / name).unlink()
    damaged = {"empty": b"", "cut": content[:-1], "last line": content[: content.rfind(b"\n", 0, -1) + 1]}
    if damage != "remove":
        (release / name).write_bytes(damaged.get(damage, content + b" "))
    result = cli("verify", release)
    assert result.exit_code == 1
    assert name in result.stdout


@given(st.sampled_from(FILES), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_verify_rejects_any_changed_byte(finished_run, tmp_path_factory, name, position, mask):
    release = shutil.copytree(finished_run.release, tmp_path_factory.mktemp("flip") / "release")
    content = bytearray((release / name).read_bytes())
    content[int(position * len(content))] ^= mask
    (release / name).write_bytes(content)
    assert not dpxfin.verify(release).passed


@verifies("TRN-14")
@pytest.mark.parametrize(
    "edit",
    [
        lambda statement: statement["banks"][1].update(epsilon=0.5),
        lambda statement: statement["banks"][1].update(delta=1e-12),
        lambda statement: statement["banks"][1]["events"].pop(),
        lambda statement: statement["banks"].pop(),
        lambda statement: statement["banks"][0].update(name="another"),
        lambda statement: statement["ledger"].update(epsilon=0.5),
        lambda statement: statement["ledger"]["heads"].pop("bank-1"),
        lambda statement: statement.update(unit="account"),
        lambda statement: statement.update(run="another"),
        lambda statement: statement.update(model_sha256="0" * 64),
        lambda statement: statement.update(format=99),
        lambda statement: statement["settings"].update(seed=1),
        lambda statement: statement["settings"].update(epsilon=0.1),
        lambda statement: statement["settings"].update(unit="account"),
    ],
)
def test_verify_rejects_edited_statement_with_valid_hashes(release, edit):
    statement = json.loads((release / "privacy.json").read_text())
    rewrite_statement(release, statement)
    assert dpxfin.verify(release).passed
    edit(statement)
    rewrite_statement(release, statement)
    assert not dpxfin.verify(release).passed


@verifies("TRN-14")
def test_verify_rejects_epsilon_understated_in_every_file(release):
    understate_epsilon(release)
    problems = dpxfin.verify(release).problems
    assert len(problems) == 5
    assert all("understates ε" in problem for problem in problems)


@verifies("TRN-14")
def test_independent_accountant_detects_fault_in_primary_accountant(release, monkeypatch):
    understate_epsilon(release)
    original = verification.epsilon_of
    monkeypatch.setattr(verification, "epsilon_of", lambda *a, **k: replace(original(*a, **k), epsilon=1.0))
    monkeypatch.setattr(verification, "_recompute_epsilon", verification._recompute_epsilon.__wrapped__)
    assert "independent accountant refutes" in dpxfin.verify(release).problems[0]


@pytest.mark.parametrize(
    "edit",
    [
        ("ε = ", "ε = 0."),
        ("1e-08", "1e-09"),
        ("each transaction", "each account"),
        ("One transaction", "One customer"),
        ("at most ", "at most 1"),
        ("of 1%", "of 5%"),
        ("bank-2: ε = ", "bank-2: ε = 1"),
        ("bank-2:", "bank-9:"),
        ("'Is Laundering'", "'Other'"),
        ("Scope", "Scope: ε = 0.1"),
        ("Scope", "No guarantee"),
    ],
)
def test_verify_rejects_edited_card_figure_with_valid_hashes(release, edit):
    card = " ".join((release / "privacy-card.txt").read_text().split())
    (release / "privacy-card.txt").write_text(card.replace(*edit, 1))
    rewrite_statement(release, json.loads((release / "privacy.json").read_text()))
    assert dpxfin.verify(release).problems == ("privacy-card.txt does not have the figures of privacy.json",)


def test_verify_exits_2_for_directory_without_release(cli, tmp_path):
    assert [cli("verify", path).exit_code for path in (tmp_path, tmp_path / "absent")] == [2, 2]


def test_verify_accepts_reworded_card_only_with_its_hash(release):
    card = (release / "privacy-card.txt").read_text()
    (release / "privacy-card.txt").write_text(card.replace("Guessing", "A random\n    guess"))
    assert not dpxfin.verify(release).passed
    rewrite_statement(release, json.loads((release / "privacy.json").read_text()))
    result = dpxfin.verify(release)
    assert (result.passed, result.claims.format, result.predates_integer_noise) == (True, 2, False)
    assert "integer noise" not in result.limits
