"""Checking a release from its files, as an outsider would."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from dpxfin.accounting import (
    Event,
    LedgerError,
    LedgerState,
    Reservation,
    compose_collusion_epsilon,
    compose_runs,
    cross_check,
    epsilon_of,
    parse_ledger,
)
from dpxfin.accounting.composition import sum_pure_epsilons
from dpxfin.releases.card import FLOATING_POINT_NOTICE, card_matches_statement
from dpxfin.releases.interpretation import build_gdp_statement
from dpxfin.releases.lineage import compose_lineage, create_reservation
from dpxfin.releases.manifest import (
    CARD,
    CHECKSUMS,
    MODEL,
    STATEMENT,
    find_release,
    format_checksums,
    format_ledger_name,
)
from dpxfin.releases.provenance import list_code_differences
from dpxfin.releases.signatures import SignatureSummary, check_signatures
from dpxfin.releases.signing import read_public_keys
from dpxfin.releases.statement import BankStatement, PrivacyStatement
from dpxfin.spec import implements

MAX_FILES, MAX_BYTES, MAX_PLANS = 2_000, 2**30, 1_000
_EPSILON_TOLERANCE = 1e-6  # another machine's accountant may differ in the last digits
_MU_TOLERANCE = 1e-4
_IGNORED_FILE_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini")
LIMITS = (
    "Verification shows that the files are consistent and that each ε follows from the recorded events. It cannot show "
    "that the noise was really added, or that all the files were not rewritten together: compare the ledger heads "
    "with the banks' own."
)
SIGNED_LIMITS = (
    "Verification shows that most banks endorse these files, and that each ε follows from the recorded events. It "
    "cannot show that the noise was really added, or that the coordinator combined the updates as agreed."
)


@dataclass(frozen=True)
class BankVerification:
    """One bank's claimed and recomputed ε. Each ε is None for a run without noise.

    Attributes:
        name: The bank's name.
        claimed: The ε in privacy.json.
        delta: The δ in privacy.json.
        recomputed: The ε of the events in the bank's ledger.
        bracket: The independent accountant's lower and upper bound.
        head: The hash of the ledger's last line.
        collusion_claimed: The ε in privacy.json if every other bank colludes, or None if it assumes no honest bank.
        collusion_recomputed: That ε, from the events in the bank's ledger.
    """

    name: str
    claimed: float | None
    delta: float
    recomputed: float | None
    bracket: tuple[float, float] | None
    head: str
    collusion_claimed: float | None = None
    collusion_recomputed: float | None = None


@dataclass(frozen=True)
class Verification:
    """The result of `verify`.

    Attributes:
        passed: Whether no problem was found.
        guarantee: Whether the release passed and has a guarantee.
        problems: One message for each problem.
        banks: Each participating bank's ε.
        claims: The privacy statement, or None if it is unreadable.
        limits: What the verification does not show.
        signing: The signatures of a deployed run.
        predates_integer_noise: Whether DP-SGD noise was added in floating point, which `limits` then explains.
        code_differences: Each way in which the verifying code differs from the code that the release records, or None
            if it records none. A difference is not a problem.
    """

    passed: bool
    guarantee: bool
    problems: tuple[str, ...]
    banks: tuple[BankVerification, ...] = ()
    claims: PrivacyStatement | None = None
    limits: str = LIMITS
    signing: SignatureSummary | None = None
    predates_integer_noise: bool = False
    code_differences: tuple[str, ...] | None = None


@implements("TRN-14")
def verify(run: str | Path, *, keys: str | Path | None = None) -> Verification:
    """Check a release's hashes, ledgers, ε, card and signatures.

    Args:
        run: A run's directory, or its release directory.
        keys: A directory of the banks' public keys. With it, those banks must have signed the release.

    Returns:
        The result. A damaged release gives problems, not an exception.

    Raises:
        ValueError: If `run` is no release, or exceeds the size limits.
    """
    files = read_release_files(find_release(run))
    trusted_keys = None if keys is None else read_public_keys(Path(keys))
    problems = list(_find_file_problems(files))
    try:
        statement = PrivacyStatement.model_validate_json(files.get(STATEMENT, b""))
    except ValidationError as error:
        detail = error.errors()[0]
        location = ascii(".".join(map(str, detail["loc"])))[:100]
        return Verification(False, False, (*problems, f"{STATEMENT} is not valid at {location}: {detail['msg'][:200]}"))
    if sha256(files.get(MODEL, b"")).hexdigest() != statement.model_sha256:
        problems.append(f"{MODEL} is not the model that {STATEMENT} describes: its hash differs")

    ledgers: dict[str, LedgerState] = {}
    for bank in statement.ledger.heads:
        try:
            text = files.get(format_ledger_name(bank), b"").decode("latin-1")
            ledgers[bank] = parse_ledger(text, source=ascii(format_ledger_name(bank))[1:-1])
        except LedgerError as error:
            problems.append(str(error))
    problems += _find_ledger_problems(statement, ledgers, files)
    problems += _find_statement_problems(statement, ledgers)
    problems += _find_lineage_problems(statement, ledgers)
    if not problems:
        problems += _find_gdp_problems(statement)
    if not problems and not card_matches_statement(files[CARD].decode(errors="replace"), statement):
        problems.append(f"{CARD} does not have the figures of {STATEMENT}")
    signing, signature_problems = check_signatures(files, statement, ledgers, trusted_keys)
    problems += signature_problems
    bank_results = []
    for bank_entry in statement.banks:
        if (ledger := ledgers.get(bank_entry.name)) and (reservation := ledger.reservations.get(statement.run)):
            recomputed, bracket = _recompute_epsilon(reservation.events, reservation.delta)
            collusion_recomputed, _ = _recompute_epsilon(reservation.remove_assumption().events, reservation.delta)
            bank_results.append(
                BankVerification(
                    bank_entry.name,
                    bank_entry.epsilon,
                    bank_entry.delta,
                    recomputed,
                    bracket,
                    ledger.head,
                    bank_entry.collusion_epsilon,
                    collusion_recomputed if reservation.min_honest_banks > 1 else None,
                )
            )
    passed, limits = not problems, LIMITS if trusted_keys is None else SIGNED_LIMITS
    if statement.predates_integer_noise:
        limits = f"{FLOATING_POINT_NOTICE} {limits}"
    guarantee = statement.guarantee and passed
    return Verification(
        passed,
        guarantee,
        tuple(problems),
        tuple(bank_results),
        statement,
        limits,
        signing,
        statement.predates_integer_noise,
        list_code_differences(statement.provenance.code) if statement.provenance else None,
    )


def read_release_files(directory: Path) -> dict[str, bytes]:
    """Return the files of the release in `directory`, by name, or raise `ValueError` past the size limits."""
    paths = list(islice(directory.rglob("*"), MAX_FILES + 1))
    files = [path for path in paths if path.is_file() and path.name not in _IGNORED_FILE_NAMES]
    if len(paths) > MAX_FILES or sum(path.stat().st_size for path in files) > MAX_BYTES:
        raise ValueError(f"{directory} is too large for a release: the limits are {MAX_FILES:,} files and 1 GiB")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def _find_file_problems(files: Mapping[str, bytes]) -> Iterator[str]:
    yield from (f"{name} is missing" for name in (MODEL, STATEMENT, CARD, CHECKSUMS) if name not in files)
    expected = format_checksums(files)
    if files.get(CHECKSUMS, expected) != expected:
        differing = set(expected.splitlines()) ^ set(files[CHECKSUMS].splitlines())
        names = sorted({line[66:].decode(errors="replace") for line in differing})[:20] or [CHECKSUMS]
        yield from (f"{name[:100]!a} does not match {CHECKSUMS}: edited, cut short, added or removed" for name in names)


def _find_ledger_problems(
    statement: PrivacyStatement, ledgers: Mapping[str, LedgerState], files: Mapping[str, bytes]
) -> Iterator[str]:
    total = statement.ledger
    for name in sorted(
        {name for name in files if name.startswith("ledger/")} - set(map(format_ledger_name, total.heads))
    ):
        yield f"{name!a} is a ledger that {STATEMENT} does not list"
    plans = {(run.events, run.delta) for ledger in ledgers.values() for run in ledger.reservations.values()}
    if len(plans) > MAX_PLANS:
        raise ValueError(f"the ledgers hold {len(plans):,} different plans; verify checks at most {MAX_PLANS:,}")
    for bank, ledger in ledgers.items():
        if ledger.head != total.heads[bank] or ledger.bank != bank:
            yield f"{format_ledger_name(bank)!a} does not end where {STATEMENT} says: lines were cut, added or edited"
        yield from _find_epsilon_problems(ascii(bank), list(ledger.reservations.values()))
    reservations = [ledger.reservations for ledger in ledgers.values()]
    runs, epsilon, delta = compose_runs(reservations, separate=total.separate, plain_sum=statement.format == 1)
    if len(ledgers) != len(total.heads):
        return
    if not (_is_same_epsilon(epsilon, total.epsilon) and runs == total.runs and math.isclose(delta, total.delta)):
        yield f"{STATEMENT} misstates the total: its ledgers hold {runs} runs, with ε = {epsilon} and δ = {delta:g}"
    collusion_epsilon = compose_collusion_epsilon(reservations, separate=total.separate)
    if not _is_same_epsilon(collusion_epsilon, total.collusion_epsilon):
        yield f"{STATEMENT} misstates the total if every other bank colludes: its ledgers give ε = {collusion_epsilon}"


def _find_epsilon_problems(owner: str, recorded: Sequence[Reservation]) -> Iterator[str]:
    for reservation in (*recorded, *(run.remove_assumption() for run in recorded if run.min_honest_banks > 1)):
        recomputed, bracket = _recompute_epsilon(reservation.events, reservation.delta)
        if (claimed := reservation.epsilon) is None or recomputed is None or bracket is None:
            continue
        if claimed < recomputed * (1 - _EPSILON_TOLERANCE):
            yield f"{owner} understates ε: it claims {claimed:.6g}, but its events give {recomputed:.6g}"
        elif claimed < bracket[0]:
            yield f"the independent accountant refutes ε = {claimed:.6g} for {owner}: at least {bracket[0]:.6g}"


@implements("WRM-2")
def _find_lineage_problems(statement: PrivacyStatement, ledgers: Mapping[str, LedgerState]) -> Iterator[str]:
    participants = [ledger for ledger in ledgers.values() if statement.run in ledger.reservations]
    if (lineage := statement.lineage) is None:
        steps = {step for ledger in participants for step in ledger.charges.get(statement.run, ())}
        if "round-1" in steps and "survey-0" not in steps:
            yield f"the ledgers show a warm start, without histograms, but {STATEMENT} has no lineage"
        return
    if len({(bank.events, bank.delta) for run in lineage.runs for bank in run.banks}) > MAX_PLANS:
        raise ValueError(f"the lineage holds more different plans than the {MAX_PLANS:,} that verify checks")
    try:
        entries = [(bank, create_reservation(run, bank, statement.unit)) for run in lineage.runs for bank in run.banks]
    except ValueError:
        yield f"{STATEMENT} has an earlier run whose guarantee, ε and events contradict each other"
        return
    yield from _find_epsilon_problems("an earlier run", list(dict.fromkeys(entry for _, entry in entries)))
    for bank, entry in entries:
        recorded = ledgers[bank.name].reservations.get(entry.run) if bank.name in ledgers else None
        if entry.guarantee and recorded not in (None, entry):
            yield f"{STATEMENT} states the earlier run {entry.run!a} differently from the ledger of {bank.name!a}"
    if participants:
        expected = compose_lineage(lineage.runs, [ledger.reservations[statement.run] for ledger in participants])
        for name in ("epsilon", "delta", "collusion_epsilon"):
            if not _is_same_epsilon(getattr(lineage, name), getattr(expected, name)):
                yield f"{STATEMENT} misstates the lineage's total: its runs give {name} = {getattr(expected, name)}"


def _is_same_epsilon(first: float | None, second: float | None) -> bool:
    return (first is None) == (second is None) and math.isclose(first or 0, second or 0)


def _find_statement_problems(statement: PrivacyStatement, ledgers: Mapping[str, LedgerState]) -> Iterator[str]:
    names = [bank_entry.name for bank_entry in statement.banks]
    participants = [bank for bank, ledger in ledgers.items() if statement.run in ledger.reservations]
    unreadable = set(statement.ledger.heads) - set(ledgers)
    if sorted(name for name in names if name not in unreadable) != sorted(participants):
        yield f"{STATEMENT} does not list exactly the banks whose ledgers hold this run"
    if statement.guarantee and statement.settings.get("seed") is not None:
        yield f"{STATEMENT} claims a guarantee for a run with a seed"
    guarantee = all(ledgers[bank].reservations[statement.run].guarantee for bank in participants)
    guarantee = guarantee and statement.has_protected_lineage
    yield from _find_settings_problems(statement)
    for bank_entry in statement.banks:
        if bank_entry.name in participants:
            reservation = ledgers[bank_entry.name].reservations[statement.run]
            expected = BankStatement.from_reservation(bank_entry.name, reservation)
            for field, stated, recorded in (
                ("min_honest_banks", statement.min_honest_banks, reservation.min_honest_banks),
                ("collusion_epsilon", bank_entry.collusion_epsilon, expected.collusion_epsilon),
                ("collusion_events", bank_entry.collusion_events, expected.collusion_events),
                ("ε", bank_entry.epsilon, reservation.epsilon),
                ("δ", bank_entry.delta, reservation.delta),
                ("events", bank_entry.events, reservation.events),
                ("unit", statement.unit, reservation.unit),
                ("guarantee", statement.guarantee, guarantee),
            ):
                if stated != recorded:
                    difference = f"{field} = {stated!a}, but its ledger says {recorded!a}"
                    yield f"{STATEMENT} gives {bank_entry.name!a} {difference}"


def _find_settings_problems(statement: PrivacyStatement) -> Iterator[str]:
    """The recorded settings must not suggest a stronger guarantee than the banks' events give."""
    settings, requested_epsilon = statement.settings, statement.settings.get("epsilon")
    if settings.get("unit") != statement.unit:
        yield f"{STATEMENT} has settings for another unit than its guarantee"
    if settings.get("min_honest_banks", 1) != statement.min_honest_banks:
        yield f"{STATEMENT} has settings for another min_honest_banks than its guarantee"
    for bank in statement.banks:
        exceeds_request = isinstance(requested_epsilon, int | float) and (
            bank.epsilon or math.inf
        ) > requested_epsilon * (1 + _EPSILON_TOLERANCE)
        if exceeds_request or settings.get("delta") != bank.delta:
            yield f"{STATEMENT} has settings with another budget than {bank.name!a} spent"


@implements("ACC-30")
def _find_gdp_problems(statement: PrivacyStatement) -> Iterator[str]:
    if (claimed := statement.gdp) is None:
        return
    plans = [bank.events for bank in statement.banks if statement.guarantee]
    delta = claimed.delta_slack or max(bank.delta for bank in statement.banks)
    recomputed = build_gdp_statement(plans, delta) if 0 < delta < 1 else None
    if recomputed is None or recomputed.delta_slack > claimed.delta_slack:
        yield f"{STATEMENT} claims μ-GDP with a slack of {claimed.delta_slack:g}, which its events do not give"
    elif claimed.mu < recomputed.mu * (1 - _MU_TOLERANCE):
        yield f"{STATEMENT} understates μ: it claims {claimed.mu:.6g}, but its events give {recomputed.mu:.6g}"


@lru_cache(maxsize=MAX_PLANS)  # banks usually share a plan
def _recompute_epsilon(events: tuple[Event, ...], delta: float) -> tuple[float | None, tuple[float, float] | None]:
    if not events:
        return None, None
    if delta == 0 and (epsilon := sum_pure_epsilons(events)) is not None:  # a query that shares the bank's ledger
        return epsilon, (0.0, math.inf)
    try:
        bracket = cross_check(events, delta=delta)
        return epsilon_of(events, delta=delta).epsilon, (bracket.lower, bracket.upper)
    except ValueError:  # such as δ = 0, at which these events guarantee nothing
        return math.inf, (0.0, math.inf)
