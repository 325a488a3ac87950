"""What an explanation quotes from the release: its privacy statement and its privacy card."""

from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from dpxfin.api.scoring import find_shared_release
from dpxfin.models.personalization.storage import is_personalized
from dpxfin.releases.card import format_assumption, format_budget, format_lineage_total
from dpxfin.releases.manifest import CARD, STATEMENT, read_checked_file
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.validation.card_sections import parse_card_section
from dpxfin.validation.reporting import Section


def read_statement(run: str | PathLike[str]) -> PrivacyStatement:
    """Read the privacy statement of `run`.

    Raises:
        ValueError: The file is damaged or does not match its checksum.
    """
    try:
        return PrivacyStatement.model_validate_json(read_checked_file(Path(run), STATEMENT))
    except ValidationError:
        raise ValueError(f"{STATEMENT} of {run} is damaged. Run `dpxfin verify` on the release.") from None


def read_card(run: str | PathLike[str]) -> Section:
    """Read the privacy card of `run` as a report section.

    Raises:
        ValueError: The file does not match its checksum.
    """
    card = parse_card_section(read_checked_file(find_shared_release(run), CARD).decode(errors="replace"))
    if is_personalized(Path(run)):
        return card.with_note("This card describes the shared model only. The personalized model has no guarantee.")
    return card


def describe_training_guarantee(statement: PrivacyStatement) -> str:
    """Describe the guarantee that `statement` gives the training rows, at the largest ε of any bank."""
    if not statement.guarantee:
        return "The model has no guarantee, so its training rows are not protected."
    if statement.lineage is not None:
        return format_lineage_total(statement.lineage)
    bank = max(statement.banks, key=lambda bank: bank.epsilon or 0.0)
    return (
        f"Each {statement.unit} that trained the model keeps its guarantee: {format_budget(bank.epsilon, bank.delta)}. "
        + format_assumption(statement.min_honest_banks, bank.collusion_epsilon, bank.delta)
    ).strip()
