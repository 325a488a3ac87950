"""The privacy card: what a guarantee covers and what it does not, for a reader without the code."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING

from dpxfin.accounting import Event, best_attack_tpr
from dpxfin.releases.interpretation import build_gdp_statement, list_interpretation_sections
from dpxfin.releases.provenance import list_provenance_facts, list_provenance_sections
from dpxfin.releases.statement import (
    EarlierRun,
    GdpStatement,
    LedgerStatement,
    LineageStatement,
    PrivacyStatement,
    ProvenanceStatement,
)
from dpxfin.spec import implements

if TYPE_CHECKING:
    from dpxfin.datasets.schema import Schema
    from dpxfin.federation.plan import Plan
    from dpxfin.federation.settings import TrainingSettings

FLOATING_POINT_NOTICE = (
    "This release predates integer noise: its DP-SGD noise was added in floating point, so the low-order bits of a "
    "bank's responses can reveal a row to a coordinator that chooses the starting weights. Its ε does not hold against "
    "such a coordinator. Train again for a release whose ε does."
)
UNPROTECTED_LINEAGE_REASON = "it started from a model that has none, and that may reveal the rows behind it"
_NEIGHBOURING_RELATIONS = {
    "transaction": "Two training tables of a bank are neighbours if one has a single row that the other lacks. "
    "Changing a row is a removal and an addition. An account with many rows has a much weaker guarantee than one row.",
    "account": "Two training tables of a bank are neighbours if one has every payment that a single account sent, and "
    "the other has none of them. Changing, adding or removing one of its payments is a removal and an addition, and "
    "costs 2ε. A payment that an account received belongs to the sender's unit, not to the receiver's.",
    "customer": "Two training tables of a bank are neighbours if one has every incoming and outgoing row of a single "
    "customer, and the other has none of them. A customer also leaves traces in other customers' rows, as their "
    "counterparty. Those rows are not part of its own unit, and are protected only as part of theirs.",
}
_TRUST_MODEL = (
    "Each bank trusts no other party. The guarantee covers every bit that the bank sends, against any coordinator and "
    "any other banks."
)
_SHARED_NOISE_TRUST_MODEL = (
    "Each bank adds only a share of the noise, and the coordinator learns only the total. A bank is honest if it adds "
    "its share and keeps that share and its keys secret. No file can show that a bank did. The coordinator is not "
    "trusted. Every figure on this card relies on the honest banks, unless it says that the other banks collude."
)
_KNOWN_WEAKNESSES = (
    "No file can prove that the noise was added: that depends on the bank's software and on its random generator.",
    "Held-out rows, scored rows and the files under internal/ are not protected.",
    "Someone who observes the bank's own machine can see how long it computes, and whether it rejects a table as "
    "unreadable.",
    "Settings that were chosen by inspecting private rows or internal reports are not accounted for.",
)
# What `verify` compares, in text without whitespace. Any rewording must keep these matches and their order.
_FIGURE_PATTERN = re.compile(r"[εδ]=[-+.e\d]*\d|\d+(?:\.\d+)?%|\d+run|\d+honest|noguarantee")
_UNIT_PATTERN = re.compile(r"(?:each|one)(transaction|account|customer)")
_GDP_FIGURE_PATTERN = re.compile(r"(?:μ=|factorof)[-+.e\d]*\d")
_MAX_EXPONENT = 700  # math.exp overflows above 709
_ATTACK_TPR_TOLERANCE = 1e-4  # another machine's accountant may round the attack bound to the adjacent value


@dataclass(frozen=True)
class PrivacyCard:
    """The content of a privacy card.

    Attributes:
        guarantee: Whether noise was added, and from secret randomness.
        unit: The privacy unit.
        banks: The banks' names.
        epsilon: The largest ε of any bank, or None without noise.
        delta: The largest δ of any bank.
        attack_tpr: The bound on a membership attack's true-positive rate at 1% false positives.
        public: The facts that the guarantee treats as public.
        scope: A sentence that says which runs the ε covers.
        plans: The distinct plans of the banks, if there is a guarantee.
        gdp: The guarantee as μ-GDP, if it is known.
        provenance: The code and the columns behind the release, if they are recorded.
        predates_integer_noise: Whether some DP-SGD noise was added in floating point.
        unit_columns: A sentence that names the unit by its columns, or "".
        min_honest_banks: The number of honest banks that `epsilon` assumes.
        collusion_epsilon: The largest ε of any bank without that assumption, or None if there is no assumption.
        lineage: The earlier runs of a warm start.
    """

    guarantee: bool
    unit: str
    banks: tuple[str, ...]
    epsilon: float | None
    delta: float
    attack_tpr: float
    public: tuple[str, ...]
    scope: str
    plans: tuple[tuple[Event, ...], ...] = ()
    gdp: GdpStatement | None = None
    provenance: ProvenanceStatement | None = None
    predates_integer_noise: bool = False
    unit_columns: str = ""
    min_honest_banks: int = 1
    collusion_epsilon: float | None = None
    lineage: LineageStatement | None = None

    @property
    def headline(self) -> str:
        """The guarantee in one sentence."""
        if self.guarantee:
            assumption = format_assumption(self.min_honest_banks, self.collusion_epsilon, self.delta)
            budget = f"{format_budget(self.epsilon, self.delta)} for each {self.unit} at each bank"
            if self.lineage is None:
                return f"{budget}. {assumption}".strip()
            parts = [f"{budget} that is in no earlier run's tables.", assumption, format_lineage_total(self.lineage)]
            return " ".join(filter(None, parts))
        if self.lineage is not None and not self.lineage.has_guarantee:
            return f"No guarantee: {UNPROTECTED_LINEAGE_REASON}."
        if self.epsilon is None:
            return "No guarantee: no noise was added."
        return "No guarantee: the noise came from a seed, so anyone with the seed can remove it."

    def list_sections(self) -> list[tuple[str, str]]:
        """Return the title and text of each section."""
        attack = "Without a guarantee, a membership attack may always succeed."
        if self.guarantee:
            attack = (
                f"An attacker who knows all other rows tests whether one {self.unit} was in the training data. At a "
                "false-positive rate of 1%, the true-positive rate is at most "
                f"{math.ceil(1000 * self.attack_tpr) / 10:g}%. Guessing achieves 1%."
            )
        weaknesses = [*([FLOATING_POINT_NOTICE] if self.predates_integer_noise else []), *_KNOWN_WEAKNESSES]
        return [
            ("Guarantee", self.headline),
            ("Scope", self.scope),
            *([("Lineage", describe_lineage(self.lineage))] if self.lineage else []),
            ("Unit", f"One {self.unit}. {self.unit_columns}".strip()),
            ("Neighbouring relation", _NEIGHBOURING_RELATIONS[self.unit]),
            *([("One payment", self._describe_payment_guarantee())] if self.unit == "customer" else []),
            ("Trust model", _TRUST_MODEL if self.min_honest_banks == 1 else _SHARED_NOISE_TRUST_MODEL),
            ("Best possible attack", attack),
            *(list_interpretation_sections(self.epsilon or 0, self.gdp, self.unit) if self.gdp else []),
            ("Treated as public", "; ".join(self.public) + "."),
            ("Known weaknesses", " ".join(weaknesses)),
            *(list_provenance_sections(self.provenance) if self.provenance else []),
        ]

    def _describe_payment_guarantee(self) -> str:
        if not self.guarantee or self.epsilon is None:
            return "A payment is no better protected than a customer."
        one_unit, two_units = (format_budget(*compute_group_budget(self.epsilon, self.delta, size)) for size in (2, 4))
        return (
            "Adding, removing or changing a payment replaces every unit that has a row of it, which is a removal and "
            f"an addition. For a payment with a row in a single unit, this run gives: {one_unit}. A payment between "
            f"two customers is in two units, at the same bank or at two banks, and this run gives: {two_units}."
        )

    def format_text(self) -> str:
        """Return the content of privacy-card.txt."""
        sections = [
            f"{title}\n{textwrap.indent(textwrap.fill(text, 96), '    ')}" for title, text in self.list_sections()
        ]
        bank_lines = "".join(format_bank_line(name, self.epsilon, self.delta, self.guarantee) for name in self.banks)
        return "\n\n".join(["PRIVACY CARD", *sections, f"By bank\n{bank_lines}"])


@implements("UNI-6")
def compute_group_budget(epsilon: float, delta: float, group_size: int) -> tuple[float | None, float]:
    """Compute the guarantee for tables that differ by several additions or removals of a unit.

    Args:
        epsilon: The ε for one addition or removal.
        delta: The δ for one addition or removal.
        group_size: The number k of additions and removals.

    Returns:
        kε, and δ (1 + e^ε + ... + e^((k-1)ε)) rounded up to three digits. The ε is None if that δ is 1 or more.

    >>> compute_group_budget(1.0, 1e-8, 2)
    (2.0, 3.72e-08)
    """
    if (group_size - 1) * epsilon > _MAX_EXPONENT:
        return None, 1.0
    group_delta = delta * sum(math.exp(index * epsilon) for index in range(group_size))
    group_delta = float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(group_delta))
    return (group_size * epsilon, group_delta) if group_delta < 1 else (None, 1.0)


def describe_unit_columns(schema: "Schema") -> str:
    """Name the privacy unit of `schema` by its columns. Return "" if the unit is one row."""
    from dpxfin.datasets.features.lineage import list_unit_columns  # verifying a release must not load Arrow

    settings = schema.settings
    if schema.unit == "transaction":
        return ""
    if schema.layout == "amlworld" and schema.unit == "customer":
        return (
            "A payment gives an outgoing row, which belongs to its 'From Bank' and 'Account', and an incoming row, "
            "which belongs to its 'To Bank' and 'Account.1'. The unit is all rows of one such bank and account."
        )
    text = f"The unit is all rows with the same {' and '.join(map(repr, list_unit_columns(schema)))}."
    if schema.unit == "account" and settings.direction:
        text += (
            f" The table has the direction column {settings.direction!r}, so the unit also holds the account's "
            "incoming rows. A payment between two accounts is then in two units, which doubles the ε given below."
        )
    return text


def format_budget(epsilon: float | None, delta: float) -> str:
    """Format (`epsilon`, `delta`), with ε rounded up so that the text never claims more than the number does.

    >>> format_budget(0.99991, 1e-8), format_budget(None, 0.0)
    ('ε = 1, δ = 1e-08', 'no guarantee')
    """
    if epsilon is None or not epsilon < 1e300:
        return "no guarantee"
    precision = 10 ** (math.floor(math.log10(max(epsilon, 1e-9))) - 3)
    return f"ε = {math.ceil(epsilon / precision - 1e-9) * precision:.4g}, δ = {delta:.3g}"


def format_bank_line(name: str, epsilon: float | None, delta: float, guarantee: bool) -> str:
    """Format an indented line with the (`epsilon`, `delta`) of bank `name`, which holds only with `guarantee`."""
    return f"    {name}: {format_budget(epsilon if guarantee else None, delta)}\n"


def format_scope(ledger: LedgerStatement | None) -> str:
    """Format the total of `ledger`, or say that ε covers one run if the run has no shared ledger."""
    if ledger is None or not (ledger.shared or ledger.runs > 1):
        return "ε covers this run alone. Other runs on the same rows add to it; --ledger keeps the total."
    runs = f"{ledger.runs} run{'s' * (ledger.runs > 1)}"
    total = f"With everything on its ledger ({runs}), the total is: {format_budget(ledger.epsilon, ledger.delta)}."
    if ledger.collusion_epsilon is None:
        return total
    return f"{total} If every other bank colludes, it is: {format_budget(ledger.collusion_epsilon, ledger.delta)}."


def format_lineage_total(lineage: LineageStatement) -> str:
    """Format the guarantee of a unit that is in the tables of the runs of `lineage` too."""
    text = (
        "The model continues an earlier one. For a unit in the tables of several or earlier runs, the total is: "
        f"{format_budget(lineage.epsilon, lineage.delta)}."
    )
    if lineage.collusion_epsilon is not None:
        honest_count = max(run.min_honest_banks for run in lineage.runs)
        text += f" Earlier runs assume up to {honest_count} honest banks." * (honest_count > 1)
        text += (
            f" If every other bank colludes, the total is: {format_budget(lineage.collusion_epsilon, lineage.delta)}."
        )
    if any(run.predates_integer_noise for run in lineage.runs):
        text += (
            " An earlier run predates integer noise, so the total does not hold against a coordinator that chose that "
            "run's starting weights."
        )
    return text


def describe_lineage(lineage: LineageStatement) -> str:
    """List the earlier runs of `lineage`, each with its model and its guarantee."""

    def format_run(run: EarlierRun) -> str:
        epsilon = max(bank.epsilon or 0.0 for bank in run.banks) if run.guarantee else None
        return f"model {run.model_sha256[:12]} ({format_budget(epsilon, max(bank.delta for bank in run.banks))})"

    return (
        f"The run started from the last of these, oldest first: {'; '.join(map(format_run, lineage.runs))}. "
        "Apart from the totals, every figure on this card is for a unit that is in no earlier run's tables."
    )


def format_assumption(min_honest_banks: int, collusion_epsilon: float | None, delta: float) -> str:
    """Say what ε assumes, and give (`collusion_epsilon`, `delta`). Return "" if `min_honest_banks` is 1."""
    if min_honest_banks == 1:
        return ""
    return (
        f"This assumes at least {min_honest_banks} honest banks in every sum. If every other bank colludes, the "
        f"guarantee is: {format_budget(collusion_epsilon, delta)}."
    )


def format_run_budgets(statement: PrivacyStatement) -> str:
    """Format the indented lines with each bank's ε in `statement`, and with the assumption behind it."""
    banks = statement.banks
    lines = "".join(format_bank_line(bank.name, bank.epsilon, bank.delta, statement.guarantee) for bank in banks)
    assumption = format_assumption(statement.min_honest_banks, _get_max_collusion_epsilon(statement), banks[0].delta)
    notes = [assumption, format_lineage_total(statement.lineage) if statement.lineage else ""]
    return lines + "".join(f"    {note}\n" for note in notes if note and statement.guarantee)


def list_public_facts(settings: "TrainingSettings", schema: "Schema", bank_names: Sequence[str]) -> tuple[str, ...]:
    """Describe the `settings`, `schema` and `bank_names`, which the guarantee treats as public."""
    from dpxfin.datasets.schema import describe_inferred_features  # verifying a release must not load Arrow

    columns = ", ".join(f"{column.name!r} ({column.kind})" for column in schema.columns) or "the AMLworld layout"
    return (
        f"column names and types: {columns}, and the label {schema.label!r}",
        *describe_inferred_features(schema),
        "the file's number and date formats",
        f"bank names: {', '.join(bank_names)}",
        "all settings, including any declared bounds and categories",
        *([f"the split date {settings.split_date}"] if settings.split_date else []),
    )


def build_plan_card(plan: "Plan", schema: "Schema", bank_names: Sequence[str]) -> PrivacyCard:
    """Build the card of a `plan` that has no release, as in a study, for the table `schema` and these `bank_names`."""
    settings = plan.settings
    plans = (plan.list_events(),) if settings.guarantee else ()
    return PrivacyCard(
        guarantee=settings.guarantee,
        unit=settings.unit,
        banks=tuple(bank_names),
        epsilon=plan.compute_epsilon(),
        delta=settings.delta,
        attack_tpr=best_attack_tpr(plan.list_events(), false_positive_rate=0.01) if settings.guarantee else 1.0,
        public=list_public_facts(settings, schema, bank_names),
        plans=plans,
        gdp=build_gdp_statement(plans, settings.delta),
        scope=format_scope(None),
        unit_columns=describe_unit_columns(schema),
        min_honest_banks=settings.min_honest_banks,
        collusion_epsilon=plan.collusion_epsilon,
    )


def build_release_card(statement: PrivacyStatement) -> PrivacyCard:
    """Build the card that `statement` implies. It gives the weakest bank's guarantee for every bank."""
    plans = tuple(dict.fromkeys(bank.events for bank in statement.banks if statement.guarantee))
    return PrivacyCard(
        guarantee=statement.guarantee,
        unit=statement.unit,
        banks=tuple(bank.name for bank in statement.banks),
        epsilon=max((bank.epsilon for bank in statement.banks if bank.epsilon is not None), default=None),
        delta=max(bank.delta for bank in statement.banks),
        attack_tpr=max((best_attack_tpr(events, false_positive_rate=0.01) for events in plans), default=1.0),
        public=statement.public,
        plans=plans,
        gdp=statement.gdp,
        provenance=statement.provenance,
        scope=format_scope(statement.ledger if statement.has_protected_lineage else None),
        lineage=statement.lineage,
        predates_integer_noise=statement.predates_integer_noise,
        unit_columns=statement.unit_columns,
        min_honest_banks=statement.min_honest_banks,
        collusion_epsilon=_get_max_collusion_epsilon(statement),
    )


def card_matches_statement(text: str, statement: PrivacyStatement) -> bool:
    """Check the figures of a stored card, whatever its wording.

    Args:
        text: The content of privacy-card.txt.
        statement: The release's privacy statement.

    Returns:
        Whether the card has the statement's unit, banks, public facts and provenance, and exactly its ε, δ, μ,
        percentages, run count and occurrences of "no guarantee", in order.
    """
    if statement.unit not in _NEIGHBOURING_RELATIONS:
        return False
    card, actual = build_release_card(statement), _normalize_text(text)
    required = [
        *card.public,
        card.unit_columns,
        *(run.model_sha256[:12] for run in (card.lineage.runs if card.lineage else ())),
        *(list_provenance_facts(card.provenance) if card.provenance else []),
        *(format_bank_line(name, card.epsilon, card.delta, card.guarantee) for name in card.banks),
    ]
    expected_cards = (
        replace(card, attack_tpr=card.attack_tpr + offset).format_text()
        for offset in (0, -_ATTACK_TPR_TOLERANCE, _ATTACK_TPR_TOLERANCE)
    )
    return all(_normalize_text(part) in actual for part in required) and any(
        _extract_figures(actual) == _extract_figures(_normalize_text(expected)) for expected in expected_cards
    )


def _get_max_collusion_epsilon(statement: PrivacyStatement) -> float | None:
    return max((bank.collusion_epsilon for bank in statement.banks if bank.collusion_epsilon is not None), default=None)


def _normalize_text(text: str) -> str:
    return "".join(text.lower().split())


def _extract_figures(normalized_text: str) -> tuple[list[str], set[str]]:
    figures = _FIGURE_PATTERN.findall(normalized_text) + _GDP_FIGURE_PATTERN.findall(normalized_text)
    return figures, set(_UNIT_PATTERN.findall(normalized_text))
