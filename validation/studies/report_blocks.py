"""The report blocks that the studies share: verdict badges and the privacy card."""

from dataclasses import replace

from dpxfin.datasets.schema import Schema
from dpxfin.federation.plan import create_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.releases.card import build_plan_card
from dpxfin.validation.card_sections import build_card_section
from dpxfin.validation.reporting import Badge, Report

# The verdicts of a check and of a claim.
_PASSING_VERDICTS = ("pass", "held")
_FAILING_VERDICTS = ("fail", "did not hold")


def build_verdict_badge(verdict: str) -> Badge:
    """Return a badge with the text `verdict`, styled as passing, failing or neutral."""
    if verdict in _PASSING_VERDICTS:
        return Badge(verdict, "pass")
    return Badge(verdict, "fail" if verdict in _FAILING_VERDICTS else "neutral")


def add_privacy_card(report: Report, schema: Schema, settings: TrainingSettings, subject: str) -> Report:
    """Add the privacy card that the study's settings would have with secret noise.

    Args:
        report: A report whose last section holds the formulas.
        schema: The table's schema.
        settings: The training settings that the card describes.
        subject: A noun phrase for the models that `settings` train.

    Returns:
        A copy of `report` with the card before its last section.
    """
    section = build_card_section(build_plan_card(create_plan(schema, settings), schema, ["every bank"]))
    note = (
        f"This card is for {subject}, trained with secret noise as by dpxfin train. The study's runs are seeded, "
        "so neither they nor this report carry the guarantee."
    )
    *result_sections, formula_section = report.sections
    return replace(report, sections=[*result_sections, section.with_note(note), formula_section])
