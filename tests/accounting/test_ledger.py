import errno
import hashlib
import json
import math
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpxfin.accounting import (
    BudgetExceeded,
    Ledger,
    LedgerError,
    PoissonGaussian,
    Reservation,
    checkpoints,
    entries,
    parse_ledger,
)
from dpxfin.spec import verifies

ROUND = PoissonGaussian(sample_rate=0.2, noise_multiplier=15.0, count=10)


def build_reservation(run="run", epsilon=1.0):
    return Reservation(run, "transaction", True, epsilon, 1e-8, (ROUND.with_count(30),))


def write_ledger(path=None, rounds=2):
    with Ledger(path, "bänk") as ledger:
        ledger.reserve(build_reservation())
        for index in range(rounds):
            ledger.charge("run", f"round {index}", ROUND, f"digest {index}")
    return ledger.text()


def rebuild_chain(lines):
    """A ledger with valid hashes, built as the documented format says."""
    text, head = "", "0" * 64
    for fields in lines:
        body = {**{key: value for key, value in fields.items() if key != "hash"}, "previous": head}
        head = hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
        text += json.dumps({**body, "hash": head}, sort_keys=True, separators=(",", ":")) + "\n"
    return text


TEXT = write_ledger()
LINES = [json.loads(line) for line in TEXT.splitlines()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bank.jsonl"


@verifies("ACC-18", "ACC-19")
def test_resumed_run_keeps_charges(path):
    assert write_ledger(path) == TEXT == path.read_text() == rebuild_chain(LINES)
    with Ledger(path, "bänk") as ledger:
        ledger.reserve(build_reservation(), limit=(1.0, 1e-8))
        assert (ledger.text(), ledger.head) == (TEXT, LINES[-1]["hash"])
        assert (ledger.get_charged_digest("run", "round 1"), ledger.get_charged_digest("run", "round 2")) == (
            "digest 1",
            None,
        )
        ledger.charge("run", "round 2", ROUND, "")
        assert not ledger.allows("run", ROUND.with_count(1))
    assert sorted(file.name for file in path.parent.glob("[!.]*")) == ["bank.jsonl", "bank.jsonl.checkpoint"]
    with pytest.raises(LedgerError, match="closed"):
        ledger.reserve(build_reservation("late"))


@verifies("ACC-18")
@pytest.mark.parametrize(
    ("run", "step", "event"),
    [
        ("run", "round 0", ROUND),
        ("run", "new", ROUND.with_count(11)),
        ("run", "new", PoissonGaussian(sample_rate=0.2, noise_multiplier=14.999)),
        ("run", "new", PoissonGaussian(sample_rate=0.21, noise_multiplier=15.0)),
        ("run", "new", None),
        ("other", "new", ROUND),
    ],
)
def test_rejected_charge_changes_nothing(path, run, step, event):
    write_ledger(path)
    with Ledger(path, "bänk") as ledger:
        with pytest.raises(BudgetExceeded):
            ledger.charge(run, step, event, "")
        assert ledger.text() == path.read_text() == TEXT
        assert ledger.allows("run", ROUND)


@verifies("ACC-18")
def test_reserve_enforces_lifetime_limit():
    ledger, unprotected = Ledger(None, "bank"), Reservation("seeded", "transaction", False, None, 0.0, ())
    for run in "abc":
        ledger.reserve(build_reservation(run, 0.1), limit=(0.3, 1e-6))
    assert ledger.compute_total() == pytest.approx((0.3, 3e-8), rel=1e-12, abs=0)
    for rejected, limit in [
        (build_reservation("d", 0.01), (0.3, 1e-6)),
        (build_reservation("d"), (9, 3e-8)),
        (unprotected, (9, 1)),
    ]:
        with pytest.raises(BudgetExceeded, match="lifetime limit"):
            ledger.reserve(rejected, limit=limit)
    with pytest.raises(LedgerError, match="already has a reservation"):
        ledger.reserve(build_reservation("a", 0.2))
    ledger.reserve(unprotected)
    ledger.charge("seeded", "round 0", None, "")
    assert ledger.compute_total()[0] == math.inf
    with pytest.raises(ValueError, match="must reserve an epsilon"):
        Reservation("e", "transaction", True, None, 1e-8, ())


@pytest.mark.parametrize("padding", [b"", b"\0" * 40])
def test_crash_at_any_byte_loses_only_incomplete_line(path, monkeypatch, padding):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    ends = [index for index, character in enumerate(TEXT) if character == "\n"]
    for size in {*range(0, len(TEXT), 13), *(end + offset for end in ends for offset in (-1, 0, 1))}:
        torn = TEXT[:size].encode() + padding
        # The replicas hold the lines that were acknowledged before the crash.
        checkpoints.get_checkpoint_path(path).write_text(TEXT[: TEXT.rfind("\n", 0, size) + 1])
        checkpoints.remove_anchors(path.parent)
        path.write_bytes(torn if size > ends[0] else torn[: ends[0] + 1])  # nothing follows an unfinished header
        with Ledger(path, "bänk") as ledger:
            retained_size = max((end for end in ends if end <= size), default=ends[0])
            assert ledger.text() == path.read_text() == TEXT[: retained_size + 1]
            ledger.reserve(build_reservation("next"))
        assert "next" in parse_ledger(path.read_text(), source="x").reservations


@pytest.mark.parametrize("content", ["notes", "notes\n", TEXT[:-1].replace("digest 1", "digest 2"), TEXT[:-1] + "x"])
def test_open_leaves_invalid_file_unchanged(path, content):
    path.write_text(content)
    with pytest.raises(LedgerError, match="line"):
        Ledger(path, "bänk")
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("retained_size", "size"),
    [(0, len(TEXT)), (20, len(TEXT)), (TEXT.index("\n") + 1, TEXT.index("\n") + 1200)],
    ids=["all", "from inside the header", "the shortest run"],
)
def test_open_rejects_zeroed_ledger_without_checkpoint(path, retained_size, size):
    zeroed = TEXT[:retained_size].encode().ljust(size, b"\0")
    path.write_bytes(zeroed)
    with pytest.raises(LedgerError, match="several lines"):
        Ledger(path, "bänk")
    assert path.read_bytes() == zeroed


def test_open_rejects_ledger_of_another_bank(path):
    write_ledger(path)
    with pytest.raises(LedgerError, match="not of 'other'"):
        Ledger(path, "other")


def test_charge_is_written_before_sync_and_survives_full_disk(path, monkeypatch):
    def fail_with_full_disk(_):
        assert "round 2" in path.read_text()
        raise OSError(errno.ENOSPC, "No space left on device")

    write_ledger(path)
    with Ledger(path, "bänk") as ledger:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "fsync", fail_with_full_disk)
            ledger.charge("run", "round 2", ROUND, "digest 2")
        assert ledger.text() == path.read_text() == TEXT
        ledger.charge("run", "round 2", ROUND, "digest 2")
    assert path.read_text() == write_ledger(rounds=3)


def test_open_rejects_second_writer(path):
    script = "import sys; from dpxfin.accounting import Ledger; Ledger(sys.argv[1], 'bank')"
    with Ledger(path, "bank"):
        assert (
            "in use by another run"
            in subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True).stderr
        )
    Ledger(path, "bank").close()


@verifies("ACC-19")
@settings(max_examples=150)
@given(st.integers(0, len(TEXT) - 1), st.integers(0, 3), st.text(max_size=3))
def test_parse_names_line_of_any_edit(index, removed, inserted):
    edited = TEXT[:index] + inserted + TEXT[index + removed :]
    if edited != TEXT:
        changed = next(at for at in range(index, len(TEXT) + 1) if edited[at : at + 1] != TEXT[at : at + 1])
        with pytest.raises(LedgerError, match=f"^file, line {TEXT[:changed].count(chr(10)) + 1}:"):
            parse_ledger(edited, source="file")


@verifies("ACC-19")
@given(st.permutations(TEXT.splitlines(keepends=True)), st.integers(0, len(TEXT)))
def test_parse_accepts_only_complete_lines_in_order(lines, size):
    for text in ("".join(lines), TEXT[:size]):
        if TEXT.startswith(text) and text.endswith("\n"):
            assert (parse_ledger(text, source="file").head == LINES[-1]["hash"]) == (text == TEXT)
        else:
            with pytest.raises(LedgerError):
                parse_ledger(text, source="file")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([10**400, "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["kind", "count", "\ud800"]), inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.data(), json_values)
def test_parse_raises_only_ledger_error_for_invalid_values(data, value):
    lines = json.loads(json.dumps(LINES))
    target = data.draw(st.sampled_from([*lines, lines[1]["events"][0], lines[2]["event"]]))
    target[data.draw(st.sampled_from([*sorted(target), "extra"]))] = value
    try:
        state = parse_ledger(rebuild_chain(lines), source="file")
    except LedgerError as error:
        assert str(error).startswith("file, line ")
    else:
        assert (
            sum(charge.event.count for charge in state.charges["run"].values())
            <= state.reservations["run"].events[0].count
        )


@verifies("ACC-18")
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*LINES, {**LINES[2], "step": "a"}, {**LINES[2], "step": "b"}], "line 6: .* exceeds the run's reservation"),
        ([*LINES, LINES[2]], "line 5: .* charged already"),
        ([*LINES, LINES[1]], "line 5: .* already has a reservation"),
        ([LINES[0], LINES[2]], "line 2: .* no reservation"),
        (LINES[1:], "line 1: a ledger has one header"),
        ([LINES[0], LINES[0]], "line 2: .* one header"),
        ([{**LINES[0], "format": 2}], "line 1: .*format"),
    ],
)
def test_parse_enforces_rules_despite_valid_hashes(lines, message):
    with pytest.raises(LedgerError, match=message):
        parse_ledger(rebuild_chain(lines), source="file")


@pytest.mark.parametrize("line", ["[" * 60_000, "9" * 60_000, "x" * 70_000, "[1]", "null", '"a"', "{}", ""], ids=len)
def test_parse_rejects_damaged_json(line):
    with pytest.raises(LedgerError, match="line 5"):
        parse_ledger(f"{TEXT}{line}\n", source="file")


def test_size_limit_applies_to_reader_and_writer(monkeypatch):
    with pytest.raises(LedgerError, match="at most 16 MiB"):
        parse_ledger("\n" * (entries.MAX_LEDGER_BYTES + 1), source="file")
    monkeypatch.setattr("dpxfin.accounting.ledger.MAX_LEDGER_BYTES", len(TEXT))
    with pytest.raises(LedgerError, match="is full"):
        write_ledger(rounds=3)


def test_parse_returns_each_charge():
    assert parse_ledger(TEXT, source="file").charges["run"]["round 1"] == entries.Charge(
        "run", "round 1", ROUND, "digest 1"
    )


def test_event_with_forged_count_of_zero_is_not_allowed():
    assert not parse_ledger(TEXT, source="file").allows("run", ROUND.model_copy(update={"count": 0}))


HEADER = TEXT[: TEXT.index("\n") + 1]


@verifies("ACC-21")
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (HEADER[:20] + "\0" * (len(HEADER) - 20), HEADER),
        (HEADER[:-1] + "\0", HEADER),
        (TEXT[:-1] + "\0\0", TEXT),
        (TEXT + "\0" * 2**16, TEXT),
        (TEXT + '{"', TEXT),
    ],
    ids=["inside header", "end of header", "last newline", "longest line", "new line"],
)
def test_open_discards_only_unwritten_tail(path, content, expected):
    path.write_text(content)
    checkpoints.get_checkpoint_path(path).write_text("" if expected == HEADER else HEADER)
    with Ledger(path, "bänk") as ledger:
        assert ledger.text() == path.read_text() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{X", "the file, line 1"), (TEXT[:-1] + "X", "the file, line 4"), (HEADER[:-2] + " ", "the file, line 1")],
    ids=["header", "last line", "end of header"],
)
def test_open_rejects_tail_that_no_crash_leaves(path, content, cause):
    path.write_text(content)
    with pytest.raises(LedgerError, match=f"cannot be used: {cause}"):
        Ledger(path, "bänk")


@verifies("ACC-21")
def test_open_names_replica_that_is_ahead(path):
    write_ledger(path)
    for target in (path, checkpoints.get_checkpoint_path(path)):
        target.write_text(TEXT[: TEXT.rindex("\n", 0, -1) + 1])
    with pytest.raises(LedgerError, match=r"its anchor in the state directory has .* it was truncated, deleted or"):
        Ledger(path, "bänk")


@verifies("ACC-21")
def test_open_rejects_checkpoint_with_other_entries_of_same_size(path):
    write_ledger(path)
    checkpoints.get_checkpoint_path(path).write_text(rebuild_chain([*LINES[:3], LINES[3] | {"digest": "digest 9"}]))
    with pytest.raises(LedgerError, match="its checkpoint holds different entries"):
        Ledger(path, "bänk")


@verifies("ACC-18")
def test_changed_reservation_is_rejected_before_lifetime_limit():
    ledger = Ledger(None, "bank")
    ledger.reserve(Reservation("run", "transaction", True, 0.0, 0.0, (ROUND,)), limit=(0, 0))
    with pytest.raises(LedgerError, match="already has a reservation"):
        ledger.reserve(build_reservation(), limit=(0, 0))
