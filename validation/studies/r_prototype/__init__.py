"""The R prototype study: the article's snippets compared with R, and the federation that the article describes."""

from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.r_prototype.experiment import compose_round_epsilons, measure_fresh_noise_auc, run_trials
from dpxfin.validation.studies.r_prototype.report import build_report
from dpxfin.validation.studies.r_prototype.results import RPrototypeResults
from dpxfin.validation.studies.r_prototype.settings import ROUND_COUNTS, compute_bank_sizes
from dpxfin.validation.studies.r_snippets import compare_with_r

__all__ = ["run"]


def run(context: StudyContext) -> StudyResult[RPrototypeResults]:
    """Run the study on simulated accounts.

    Args:
        context: The options. `context.rows` is the total number of accounts.

    Returns:
        The report and results. The study passes if every snippet matches R.

    Raises:
        ValueError: If `context` has a table, or `context.rows` is out of range.
    """
    if context.data is not None:
        raise ValueError(f"the r-prototype study simulates its accounts, but DATA is {context.data.name}. Omit DATA.")
    bank_sizes, seeds = compute_bank_sizes(context.rows), context.list_seeds(5 if context.quick else 30)
    results = RPrototypeResults(
        snippets=compare_with_r(),
        auc_with_fresh_noise=measure_fresh_noise_auc(max(len(seeds), 2)),
        composition={rounds: compose_round_epsilons(rounds) for rounds in (1, *ROUND_COUNTS)},
        bank_sizes=bank_sizes,
        seeds=len(seeds),
        trials=run_trials(context, bank_sizes, seeds),
    )
    passed = all(snippet.matches for snippet in results.snippets)
    return StudyResult(build_report(results, context.provenance), results, passed)
