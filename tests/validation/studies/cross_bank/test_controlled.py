import numpy as np

from dpxfin.spec import verifies
from dpxfin.validation.studies.cross_bank.controlled import estimate_gain
from dpxfin.validation.studies.cross_bank.examples import ControlledExamples
from dpxfin.validation.studies.cross_bank.settings import TASKS


@verifies("XBK-14")
def test_task_labels_depend_only_on_matching_residual():
    examples = ControlledExamples.draw_examples(1_000, np.random.default_rng(0))
    exact, observed = examples.compute_states(1.0), examples.compute_states(0.1)
    queried_means = exact[np.arange(1_000), examples.queried_accounts, 4]
    residuals = exact[..., 4].mean(axis=1), exact[..., 5].sum(axis=1), queried_means
    correlations = np.corrcoef([examples.compute_labels(task, 0.0) for task in TASKS], residuals)[:3, 3:]
    assert correlations.diagonal().min() > 0.6
    assert np.abs(correlations[~np.eye(3, dtype=bool)]).max() < 0.35
    assert len({examples.compute_labels(task, 1.0).tobytes() for task in TASKS}) == 1
    assert 0.5 < (observed[..., 4] - exact[..., 4]).std() < 2


@verifies("XBK-14")
def test_estimate_gain_pairs_and_resamples_by_data_set():
    observable = [[0.2], [0.5], [0.8]]
    gain = estimate_gain([[0.21, 0.22], [0.51, 0.52], [0.81, 0.82]], observable)
    assert 0.01 - 1e-9 <= gain.low <= gain.value <= gain.high <= 0.02 + 1e-9
    assert estimate_gain([[0.3] * 50, [0.6] * 50, [0.75] * 50], observable).low < 0  # draws do not add data sets
