"""The privacy card as a section of a report."""

import numpy as np

from dpxfin.accounting.tradeoff import GdpBound, compute_tradeoff_curve
from dpxfin.releases.card import PrivacyCard
from dpxfin.spec.arrays import Vector
from dpxfin.validation.reporting import ChartRow, Facts, Line, LineChart, Section, TableBlock


def build_card_section(card: PrivacyCard) -> Section:
    """Build a report section from `card`, with its trade-off curve and a table of each bank's (ε, δ)."""
    epsilon = card.epsilon if card.guarantee else "no guarantee"
    rows = [(name, epsilon, card.delta if card.guarantee else None) for name in card.banks]
    charts = [build_tradeoff_charts(card)] if card.plans else []
    return Section("Privacy card", [Facts(card.list_sections()), *charts, TableBlock(["Bank", "ε", "δ"], rows)])


def build_tradeoff_charts(card: PrivacyCard) -> ChartRow:
    """Plot the best possible membership attack on the plans of `card`, on linear and on logarithmic axes."""

    def build_chart(title: str, rates: Vector, caption: str, *, is_log: bool) -> LineChart:
        tprs = np.max([compute_tradeoff_curve(plan, rates, delta=card.delta) for plan in card.plans], axis=0)
        lines = [Line("Bound from the plan", rates, tprs)]
        if card.gdp:
            lines.append(Line("Bound from μ", rates, GdpBound(card.gdp.mu, card.gdp.delta_slack).bound_tprs(rates)))
        return LineChart(
            title,
            [*lines, Line("Guessing", rates, rates)],
            x_label="False-positive rate",
            y_label="True-positive rate",
            log_x=is_log,
            log_y=is_log,
            caption=caption,
        )

    caption = f"No test for one {card.unit} lies above either bound. Nearer to guessing is more private."
    if card.lineage is not None:
        caption += f" Both bounds are for a {card.unit} that is in no earlier run's tables."
    return ChartRow(
        [
            build_chart("Trade-off curve", np.linspace(0, 1, 101) ** 2, caption, is_log=False),
            build_chart("At low false-positive rates", np.geomspace(1e-5, 1, 61), "", is_log=True),
        ]
    )


def parse_card_section(text: str) -> Section:
    """Build a report section from `text`, the content of a release's privacy-card.txt."""
    sections = (section.partition("\n") for section in text.split("\n\n")[1:])
    return Section("Privacy card", [Facts([(title, " ".join(body.split())) for title, _, body in sections])])
