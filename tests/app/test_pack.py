import json
import re
import shutil
import sys
from hashlib import sha256
from pathlib import Path

import pytest

import dpxfin
from dpxfin.datasets.simulator import simulate
from dpxfin.spec.traceability import get_source_root, trace_formulas
from dpxfin.validation import statistics
from dpxfin.validation.checks import suite
from dpxfin.validation.checks.result import Check
from dpxfin.validation.pack.scope import RunScope
from dpxfin.validation.reporting import Section

STORED = Path(__file__).resolve().parents[1] / "stored/format-1"
HOSTILE_TEXT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def new_payments():
    return simulate(3000, seed=1, prevalence=0.2).to_frame()


@pytest.fixture(scope="module")
def pack(finished_run, new_payments, tmp_path_factory):
    """A pack with only the ledger's probes, whose table has a hostile column name and segment."""
    frame = new_payments.assign(**{HOSTILE_TEXT: HOSTILE_TEXT})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunScope, "list_probes", lambda _: {"ledger.lifetime_limit"})
        out = tmp_path_factory.mktemp("packs") / "pack"
        return dpxfin.build_validation_pack(finished_run.release, frame, out=out, segment=HOSTILE_TEXT)


@pytest.fixture
def fast_rendering(monkeypatch):
    """Skip the drawing of equations, which takes most of a pack's time."""
    monkeypatch.setattr("dpxfin.validation.pack.report._build_formula_sections", lambda _: [Section("F", [])])


def get_statuses(pack):
    return {finding.topic: finding.status for finding in pack.findings}


def test_pack_has_a_manifest_and_the_results_of_the_separate_commands(pack, finished_run, new_payments):
    names = ["baseline.json", "report.html", "results.json"]
    expected = "".join(f"{sha256((pack.path / name).read_bytes()).hexdigest()}  {name}\n" for name in names)
    assert (pack.path / "SHA256SUMS").read_text() == expected
    results = json.loads((pack.path / "results.json").read_text())
    auprc = statistics.auprc(dpxfin.score(finished_run.path, new_payments), new_payments["Is Laundering"])
    assert results["evaluation"]["by_row"]["detection"]["auprc"]["value"] == pytest.approx(auprc)
    assert results["verification"]["banks"][0]["recomputed"] == finished_run.privacy.banks[0].epsilon
    assert results["release_sha256"]["model.safetensors"] == finished_run.privacy.model_sha256
    assert [(trial["honest"], trial["planted"]) for trial in results["audits"]["defects"]] == [("pass", "fail")]
    assert pack.passed
    assert [get_statuses(pack)[topic] for topic in ("Guarantee", "Code", "Audits")] == ["pass"] * 3


def test_document_is_offline_ordered_and_every_link_has_a_target(pack):
    html = pack.report.read_text()
    headings = re.findall(r'<h2 class="part">(?:\d\. )?([^<:]+)', html)
    assert headings == ["Conceptual soundness", "Outcomes analysis", "Ongoing monitoring", "Appendix"]
    assert set(re.findall(r'<a href="([^"]+)"', html)) <= {
        f"#{anchor}" for anchor in re.findall(r' id="([^"]+)"', html)
    }
    assert html.index("Internal:") < html.index("supports validation") < html.index('class="part"')
    assert "complian" not in html.lower()
    assert "<script" not in html
    assert 'id="MEC-13"' in html


def test_pack_is_a_baseline_for_monitor(pack, finished_run, new_payments, tmp_path):
    assert dpxfin.monitor(finished_run.release, new_payments, baseline=pack.path, out=tmp_path / "month").passed


def test_edited_release_gives_a_failing_pack(cli, finished_run, payments_file, tmp_path, fast_rendering):
    run = shutil.copytree(finished_run.path, tmp_path / "run")
    (run / "release/ledger/bank-1.jsonl").write_text("")
    result = cli("build-pack", run, payments_file, "--out", tmp_path / "pack", "--audits", "none")
    assert result.exit_code == 1
    assert "Failed: guarantee." in result.stdout
    assert "Audits (not measured)" in result.stdout
    assert "name and size of the training table" in result.stdout


def test_failed_audit_fails_the_pack(finished_run, new_payments, tmp_path, monkeypatch, fast_rendering):
    probe = suite.Probe("samplers", lambda _: Check("samplers.example", "Example", "inconclusive", "", ""))
    monkeypatch.setattr(suite, "probes", lambda *_, **__: [probe])
    pack = dpxfin.build_validation_pack(
        finished_run.path, new_payments[:20].assign(**{"Is Laundering": 0}), out=tmp_path / "p"
    )
    assert not pack.passed
    assert pack.conclusion.startswith("Failed: audits.")
    assert pack.conclusion.endswith("Not measured: detection, challenger, stability.")


def test_release_of_the_first_version_is_flagged(tmp_path, fast_rendering):
    pack = dpxfin.build_validation_pack(STORED / "mlp", STORED / "rows.csv", out=tmp_path / "pack", audits="none")
    assert (get_statuses(pack)["Guarantee"], get_statuses(pack)["Code"]) == ("fail", "review")


def test_bad_input_writes_nothing(cli, finished_run, new_payments, tmp_path):
    new_payments.drop(columns="Is Laundering").to_csv(tmp_path / "unlabelled.csv", index=False)
    for out, options, message in (
        ("pack", [], "Is Laundering"),
        ("pack", ["--audits", "some"], "audits must"),
        (".", [], "exists"),
    ):
        result = cli("build-pack", finished_run.path, tmp_path / "unlabelled.csv", "--out", tmp_path / out, *options)
        assert (result.exit_code, message in result.output) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["unlabelled.csv"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "trees", "unit": "customer"},
        {"model": "logistic", "method": "dpxfin", "noise_on": "update", "optimizer": "adam", "unit": "account"},
    ],
    ids=["default", "trees", "update"],
)
def test_trace_lists_every_formula_that_a_run_executes(payments, tmp_path, settings):
    executed, root, tool = set(), get_source_root(), sys.monitoring.PROFILER_ID

    def record_function(code, _):
        executed.add((code.co_filename, code.co_qualname))
        return sys.monitoring.DISABLE

    sys.monitoring.use_tool_id(tool, "trace test")
    try:
        sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, record_function)
        sys.monitoring.restart_events()
        sys.monitoring.set_events(tool, sys.monitoring.events.PY_START)
        run = dpxfin.train(payments, out=tmp_path / "run", epsilon=4, config={"rounds": 3, **settings})
    finally:
        sys.monitoring.set_events(tool, 0)
        sys.monitoring.free_tool_id(tool)
    executed = {(Path(file).resolve(), name) for file, name in executed}
    formulas_by_function = {}
    for name, entry in trace_formulas().items():
        for location in entry.code:
            formulas_by_function.setdefault((root / location.path, location.name), set()).add(name)
    listed = set(RunScope.from_release(run.privacy, dpxfin.load(run.path)).list_formulas())
    used = {function[1]: names for function, names in formulas_by_function.items() if function in executed}
    assert len(used) > 15
    # The internal report is no part of the release. The other three are entered only to find that they do not apply.
    exempt = {"SCL-3", "DDP-6", "TRN-18", "WRM-1", *(name for name in trace_formulas() if name.startswith("STA-"))}
    unlisted = {function: names for function, names in used.items() if not names & (listed | exempt)}
    assert not unlisted, f"add these to RunScope.list_formulas: {unlisted}"
    assert ("TRE-4" in listed, "TRN-4" in listed) == (
        settings.get("model") == "trees",
        settings.get("model") != "trees",
    )
    assert not listed & {"DEP-1", "DDP-1", "QRY-1"}
