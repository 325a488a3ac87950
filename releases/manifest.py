"""The release directory: everything in it follows from noised responses and public settings."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from dpxfin.accounting import compose_collusion_epsilon, compose_runs, parse_ledger
from dpxfin.releases.card import PrivacyCard, build_release_card, describe_unit_columns, list_public_facts
from dpxfin.releases.interpretation import build_gdp_statement
from dpxfin.releases.lineage import compose_lineage
from dpxfin.releases.provenance import build_provenance
from dpxfin.releases.statement import (
    RELEASE_FORMAT,
    BankStatement,
    EarlierRun,
    LedgerStatement,
    PrivacyStatement,
    ReleaseFormat,
)
from dpxfin.runtime.files import stage_output

if TYPE_CHECKING:
    from dpxfin.federation.plan import Plan
    from dpxfin.models.detector import Detector

MODEL, STATEMENT, CARD, CHECKSUMS = "model.safetensors", "privacy.json", "privacy-card.txt", "SHA256SUMS"
SIGNATURES, ENDORSEMENTS = "signatures.json", "endorsements.json"  # of a deployed run


def format_ledger_name(bank: str) -> str:
    """Return the path of the ledger of `bank`, relative to a release."""
    return f"ledger/{bank}.jsonl"


def format_checksums(files: Mapping[str, bytes]) -> bytes:
    """Return SHA256SUMS for `files`, by name, in the format that `sha256sum` checks without dpxfin."""
    lines = (f"{sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files) if name != CHECKSUMS)
    return "".join(lines).encode(errors="replace")


def compute_endorsed_digest(files: Mapping[str, bytes]) -> str:
    """Return the hash that banks sign at the end of a run: it covers all `files` except the endorsements."""
    return sha256(
        format_checksums({name: content for name, content in files.items() if name != ENDORSEMENTS})
    ).hexdigest()


def find_release(run: str | Path) -> Path:
    """Locate a release.

    Args:
        run: A run's directory, or its release directory.

    Returns:
        The release directory.

    Raises:
        ValueError: If `run` is unfinished, a graph model, a personalized model, or no run at all.
    """
    directory = Path(run)
    if (directory / "personalized.json").exists():
        raise ValueError(
            f"{directory} is a personalized model, not a release: it is internal, has no privacy guarantee and must "
            "not leave the bank. Give the release from which it was made."
        )
    if (directory / "release").is_dir():
        return directory / "release"
    if (directory / "internal" / "unfinished").is_dir():
        raise ValueError(f"{directory} is an unfinished run. Repeat its train command with --resume.")
    if (directory / "summary.json").exists() and (directory / MODEL).exists() and not (directory / STATEMENT).exists():
        raise ValueError(
            f"{directory} holds a graph model, which has no guarantee and no release. Use dpxfin.api.graph."
        )
    if not any((directory / name).exists() for name in (MODEL, STATEMENT, CHECKSUMS)):
        raise ValueError(
            f"{directory} is not a run or a release" if directory.exists() else f"{directory} does not exist"
        )
    return directory


def read_checked_file(run: str | Path, name: str) -> bytes:
    """Read one file of a release, and check it against SHA256SUMS if the release has that file.

    Args:
        run: A run's directory, or its release directory.
        name: The file's path within the release.

    Returns:
        The file's content.

    Raises:
        ValueError: If the file is missing or does not match its checksum.
    """
    release = find_release(run)
    path, listing = release / name, release / CHECKSUMS
    if not path.is_file():
        raise ValueError(f"{path} is missing. Run `dpxfin verify` on the release.")
    content = path.read_bytes()
    if listing.exists() and format_checksums({name: content}) not in listing.read_bytes():
        raise ValueError(f"{path} does not match {CHECKSUMS}. Run `dpxfin verify` on the release.")
    return content


def assemble_release(
    detector: "Detector",
    plan: "Plan",
    run: str,
    ledgers: Mapping[str, str],
    *,
    shared: bool,
    separate: bool = False,
    release_format: ReleaseFormat = RELEASE_FORMAT,
    earlier_runs: Sequence[EarlierRun] = (),
) -> tuple[dict[str, bytes], PrivacyStatement, PrivacyCard]:
    """Build a release in memory.

    Args:
        detector: The trained model.
        plan: The plan that the banks followed.
        run: The run's id in the ledgers.
        ledgers: The text of each ledger, by bank.
        shared: Whether the ledgers outlive this run.
        separate: Whether each bank kept its own rows and ledger.
        release_format: 1 only to finish a run that dpxfin 0.1.0 began.
        earlier_runs: The runs that trained the initial model of a warm start.

    Returns:
        The files by name, the privacy statement and the card.
    """
    states = {bank: parse_ledger(text, source=bank) for bank, text in ledgers.items()}
    reservations = [state.reservations for state in states.values()]
    runs, epsilon, delta = compose_runs(reservations, separate=separate, plain_sum=release_format == 1)
    heads = {bank: state.head for bank, state in states.items()}
    total = LedgerStatement(
        shared=shared,
        runs=runs,
        epsilon=epsilon,
        delta=delta,
        heads=heads,
        separate=separate,
        collusion_epsilon=compose_collusion_epsilon(reservations, separate=separate),
    )
    reserved = {bank: state.reservations[run] for bank, state in states.items() if run in state.reservations}
    model = detector.to_bytes()
    statement = PrivacyStatement(
        format=release_format,
        guarantee=all(entry.guarantee for entry in reserved.values())
        and all(entry.guarantee for entry in earlier_runs),
        unit=plan.settings.unit,
        public=list_public_facts(plan.settings, detector.schema, list(reserved)),
        banks=tuple(BankStatement.from_reservation(bank, reservation) for bank, reservation in reserved.items()),
        run=run,
        model_sha256=sha256(model).hexdigest(),
        ledger=total,
        settings=plan.settings.model_dump(mode="json", exclude={"device"}),
        unit_columns=describe_unit_columns(detector.schema),
        min_honest_banks=plan.settings.min_honest_banks,
        lineage=compose_lineage(earlier_runs, list(reserved.values())) if earlier_runs else None,
    )
    if release_format > 1:  # other code began a run of format 1, and that code must be able to read its statement
        plans = [bank.events for bank in statement.banks if statement.guarantee]
        gdp = build_gdp_statement(plans, plan.settings.delta)
        statement = statement.model_copy(update={"gdp": gdp, "provenance": build_provenance(detector.schema)})
    card = build_release_card(statement)
    files = {
        MODEL: model,
        STATEMENT: statement.model_dump_json(indent=2).encode() + b"\n",
        CARD: card.format_text().encode(),
    }
    return files | {format_ledger_name(bank): text.encode() for bank, text in ledgers.items()}, statement, card


def write_release(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by name, and their SHA256SUMS atomically to the new `directory`."""
    with stage_output(directory) as temporary:
        for name, content in {**files, CHECKSUMS: format_checksums(files)}.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)
