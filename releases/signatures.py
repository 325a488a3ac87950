"""Checking the banks' signatures in a deployed run's release."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from dpxfin.accounting import LedgerState
from dpxfin.releases.manifest import ENDORSEMENTS, SIGNATURES, compute_endorsed_digest
from dpxfin.releases.signing import PublicKeys, Signatures, is_signed
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.spec import implements


@dataclass(frozen=True)
class SignatureSummary:
    """Which banks signed a release.

    Attributes:
        keys_checked: Whether the keys were given. Keys from the release itself prove no identity.
        banks: The banks that signed their ledgers.
        endorsed_by: The banks that endorsed the release's files.
        updates: Number of signed responses.
        unconfirmed: The banks that did not endorse, whose ledgers may be out of date.
        absent: The banks that have a given key but are not in the release.
    """

    keys_checked: bool
    banks: tuple[str, ...]
    endorsed_by: tuple[str, ...]
    updates: int
    unconfirmed: tuple[str, ...]
    absent: tuple[str, ...]


@implements("DEP-3")
def check_signatures(
    files: Mapping[str, bytes],
    statement: PrivacyStatement,
    ledgers: Mapping[str, LedgerState],
    keys: Mapping[str, PublicKeys] | None,
) -> tuple[SignatureSummary | None, list[str]]:
    """Check the signatures of a release. A simulated run has none, which is a problem only with `keys`.

    Args:
        files: The release's files, by name.
        statement: Its privacy statement.
        ledgers: Its readable ledgers, by bank.
        keys: The trusted public keys by bank, or None to use those in the release.

    Returns:
        The summary, or None without signatures, and one message for each problem.
    """
    if keys is None and not statement.ledger.separate and SIGNATURES not in files and ENDORSEMENTS not in files:
        return None, []
    try:
        signed = Signatures.model_validate_json(files.get(SIGNATURES, b""))
        endorsements = TypeAdapter(dict[str, str]).validate_json(files.get(ENDORSEMENTS, b""))
    except ValidationError:
        return None, [f"no bank has signed this release: {SIGNATURES} or {ENDORSEMENTS} is missing or not valid"]
    problems = list(_find_bank_problems(signed, statement, ledgers, keys))
    digest = compute_endorsed_digest(files)
    for bank, signature in endorsements.items():
        fields = statement.run, digest, statement.ledger.heads.get(bank, "")
        if bank not in signed.banks or not is_signed(signed.banks[bank].key, signature, "release", bank, *fields):
            problems.append(f"{bank[:100]!a} did not endorse these files with this ledger: one changed after it signed")
    members = {*signed.banks, *(keys or ())}
    if not endorsements:
        problems.append("no bank endorses these files, so nothing ties the model to the signed ledgers")
    elif 2 * len(endorsements) <= len(members):
        problems.append(f"only {len(endorsements)} of {len(members)} banks endorse these files, so others may exist")
    update_count = sum(len(signatures.updates) for signatures in signed.banks.values())
    unconfirmed, absent = sorted(signed.banks.keys() - endorsements.keys()), sorted(members - signed.banks.keys())
    summary = SignatureSummary(
        keys is not None, (*signed.banks,), (*endorsements,), update_count, (*unconfirmed,), (*absent,)
    )
    return summary, problems


def _find_bank_problems(
    signed: Signatures,
    statement: PrivacyStatement,
    ledgers: Mapping[str, LedgerState],
    keys: Mapping[str, PublicKeys] | None,
) -> Iterator[str]:
    if set(signed.banks) != set(statement.ledger.heads):
        yield f"{SIGNATURES} does not list exactly the banks whose ledgers the release holds"
    for bank, signatures in signed.banks.items():
        if keys is not None and bank not in keys:
            yield f"{bank[:100]!a} has no public key among those given"
        elif keys is not None and keys[bank].signing_key != signatures.key:
            yield f"{bank!a} was signed for with another key than the one given"
        if bank not in ledgers:
            continue
        if not is_signed(signatures.key, signatures.head, "head", bank, ledgers[bank].head):
            yield f"{bank!a} did not sign the head of the ledger in this release"
        charges = ledgers[bank].charges.get(statement.run, {})
        for step, signature in signatures.updates.items():
            digest = charges[step].digest if step in charges else ""
            if not is_signed(signatures.key, signature, "update", bank, statement.run, step, digest):
                yield f"{bank!a} did not sign the update {step[:100]!a} that its ledger records"
