"""The R prototype's three snippets, compared with R's output."""

from dataclasses import dataclass

import numpy as np

from dpxfin import reference

R_VERSION = "4.2.2"
TOLERANCE = 1e-12
# Keyed by snippet and R expression. A test compares these with tests/vectors/r-prototype.json, which is not installed.
R_OUTPUTS: dict[str, tuple[float, ...]] = {
    "1: noisy_grad": (
        0.13400631809188787,
        -0.08554474664243163,
        0.05559278935371056,
        0.036309431300829316,
        -0.021123806797738197,
    ),
    "2: global_grad": (
        0.10012143086201686,
        -0.04924634321372084,
        0.04555800180635804,
        0.02489950934194885,
        -0.019449375591910577,
    ),
    "2: raw_global": (
        0.09493975903614457,
        -0.0591566265060241,
        0.04506024096385542,
        0.022530120481927714,
        -0.02180722891566265,
    ),
    "3: scores[c(1, 100, 101, 1000)]": (1.7005365064691833, 0.847264460186243, 0.405717509581886, 0.652157004335431),
    "3: noisy_scores[c(1, 100, 101, 1000)]": (
        2.1122409955104775,
        0.8201433254248823,
        0.4991480153310176,
        0.8934512069366896,
    ),
    "3: auc_original, auc_noisy": (0.9473222222222222, 0.8533888888888889),
}
_CLASS_BOUNDARY_INDICES = [0, 99, 100, 999]


@dataclass(frozen=True)
class SnippetComparison:
    """One snippet output, computed by dpxfin and by R. Field names are keys of results.json.

    Attributes:
        name: The snippet's number and the R expression.
        ours: The values that dpxfin computes.
        from_r: The values that R computes.
        largest_difference: The maximum absolute difference between them.
        matches: Whether that difference is at most `TOLERANCE`.
    """

    name: str
    ours: tuple[float, ...]
    from_r: tuple[float, ...]
    largest_difference: float
    matches: bool


def compare_with_r() -> list[SnippetComparison]:
    """Run the three snippets, and return one comparison for each entry of `R_OUTPUTS`."""
    snippet_2, snippet_3 = reference.snippet_2(), reference.snippet_3()
    outputs = (
        reference.snippet_1(),
        snippet_2.noisy_mean,
        snippet_2.raw_mean,
        snippet_3.scores[_CLASS_BOUNDARY_INDICES],
        snippet_3.noisy_scores[_CLASS_BOUNDARY_INDICES],
        np.array([snippet_3.auc, snippet_3.noisy_auc]),
    )
    comparisons = []
    for (name, expected), actual in zip(R_OUTPUTS.items(), outputs, strict=True):
        difference = float(np.abs(actual - expected).max())
        matches = difference <= TOLERANCE
        comparisons.append(SnippetComparison(name, tuple(actual.tolist()), expected, difference, matches))
    return comparisons
