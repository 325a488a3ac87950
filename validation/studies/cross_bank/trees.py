"""The tree baseline: boosted trees on what a silo knew at the time of each payment."""

from collections.abc import Sequence

import numpy as np
import xgboost
from scipy.special import expit

from dpxfin.accounting import Ledger
from dpxfin.graph.data import Silo, Snapshots
from dpxfin.graph.data.history import compute_history_counts
from dpxfin.graph.data.multigraph import SECONDS_PER_DAY, Features, Multigraph
from dpxfin.graph.data.snapshots import TEST, TRAINING
from dpxfin.graph.federation import GraphSettings
from dpxfin.graph.federation.exchange import release_cumulative_degrees, route_rows
from dpxfin.graph.federation.payloads import PayloadProtector, plan_protection
from dpxfin.reference import compute_weighted_mean
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_MAX_RELEASES = 32
_BOOSTING = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1, "subsample": 0.8, "max_bin": 64}
_SINGLE_CLASS_MARGIN = 10.0  # the absolute margin of a silo whose training labels lack a class


def build_history_features(silo: Silo) -> Features:
    """Return the inputs of each edge of `silo`, followed by its ten history counts."""
    return np.hstack([silo.features, compute_history_counts(silo.senders, silo.receivers, silo.times)])


def schedule_releases(graph: Multigraph) -> Vector:
    """Return at most 32 evenly spaced midnights over the span of `graph`. No payment precedes the first."""
    first, last = graph.times[[0, -1]] // SECONDS_PER_DAY
    return np.arange(first, last + 1, np.ceil((last + 1 - first) / _MAX_RELEASES)) * SECONDS_PER_DAY


@implements("XBK-15")
def exchange_receiver_counts(
    silos: Sequence[Silo], release_times: Vector, epsilon: float, seed: int
) -> tuple[list[Features], int]:
    """Give each payment its receiver's degrees at the last release before it.

    Args:
        silos: Each silo's subgraph.
        release_times: The result of `schedule_releases`.
        epsilon: ε of all releases together. The degrees of a silo's own accounts stay exact for that silo.
        seed: Seed of the noise.

    Returns:
        Each silo's features, shape [edge_count, 2], and the number of bytes sent.
    """
    settings = GraphSettings(interface="observable+degree", count_epsilon=epsilon, seed=seed)
    protection = plan_protection(settings, state_release_count=0)
    assert protection is not None
    published, tables = [], []
    for silo in silos:
        bounds = [0, *np.searchsorted(silo.times, release_times).tolist()]
        exposed = silo.find_exposed_accounts(len(silo.edges))
        protector = PayloadProtector(Ledger(None, silo.name), protection, settings)
        published.append((silo.accounts[exposed], release_cumulative_degrees(silo, bounds, protector)[exposed]))
        tables.append(release_cumulative_degrees(silo, bounds, None))
    received, features = route_rows(published, [silo.accounts[~silo.owned] for silo in silos]), []
    for silo, table, rows in zip(silos, tables, received, strict=True):
        table[~silo.owned] = rows
        last_releases = np.searchsorted(release_times, silo.times, "right") - 1
        features.append(table[silo.receivers, last_releases].astype(np.float32))
    return features, sum(rows.nbytes for rows in received)


def score_with_trees(
    silos: Sequence[Silo], features: Sequence[Features], snapshots: Snapshots, *, tree_count: int, seed: int
) -> tuple[Vector, Vector]:
    """Fit boosted trees at each silo, and score the test period.

    Args:
        silos: Each silo's subgraph.
        features: Each silo's inputs, with one row for each of its edges.
        snapshots: The period boundaries.
        tree_count: Number of boosting rounds.
        seed: Seed of the row subsampling.

    Returns:
        The scores from the sender's silo's trees, and those from the weighted mean margin of all silos' trees. Both
        are in the graph's order.
    """
    targets = [silo.find_supervised_edges(snapshots.slice_period(silo.times, TEST)) for silo in silos]
    test_rows = np.concatenate([inputs[edges] for inputs, edges in zip(features, targets, strict=True)])
    margins, weights = np.full((len(silos), len(test_rows)), -_SINGLE_CLASS_MARGIN), np.zeros(len(silos))
    for silo, inputs in zip(silos, features, strict=True):
        edges = silo.find_supervised_edges(snapshots.slice_period(silo.times, TRAINING))
        if (labels := silo.labels[edges]).all() and len(labels):
            margins[silo.index] = _SINGLE_CLASS_MARGIN
        elif labels.any():
            booster = xgboost.train({**_BOOSTING, "seed": seed}, xgboost.DMatrix(inputs[edges], labels), tree_count)
            margins[silo.index] = booster.inplace_predict(test_rows, predict_type="margin")
            weights[silo.index] = len(labels)
    sender_silos = np.repeat(np.arange(len(silos)), [len(edges) for edges in targets])
    local = margins[sender_silos, np.arange(len(test_rows))]
    order = np.argsort(np.concatenate([silo.edges[edges] for silo, edges in zip(silos, targets, strict=True)]))
    return expit(local)[order], expit(compute_weighted_mean(margins, weights) if weights.any() else local)[order]
