"""Shapley values as one linear map of the margins of fixed coalitions, which all rows share."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec import implements

Matrix = NDArray[np.float64]
MAX_EXACT_PLAYERS = 10  # up to this count, every coalition is evaluated


@dataclass(frozen=True)
class Coalitions:
    """A fixed set of coalitions, and the linear map from their margins to Shapley values.

    Attributes:
        members: Membership indicators, shape [coalition_count, player_count].
        to_values: The matrix that maps margins, shape [row_count, coalition_count], to Shapley values.
    """

    members: Matrix
    to_values: Matrix

    @property
    def exact(self) -> bool:
        """Whether every coalition is present."""
        return len(self.members.T) <= MAX_EXACT_PLAYERS


@implements("EXP-2")
def sample_coalitions(player_count: int, rng: np.random.Generator) -> Coalitions:
    """Choose the coalitions to evaluate, and solve the Shapley kernel regression for them.

    Args:
        player_count: The number of players. Up to `MAX_EXACT_PLAYERS`, every coalition is used.
        rng: Draws complementary pairs of coalitions when there are more players.
    """
    halves, weights = (
        _enumerate_halves(player_count) if player_count <= MAX_EXACT_PLAYERS else _sample_halves(player_count, rng)
    )
    members = np.vstack([np.zeros(player_count), np.ones(player_count), halves, 1 - halves])
    weighted = members.T * np.concatenate([[0, 0], weights, weights])
    # Least squares, with one more equation which constrains the values to sum to the full coalition's gain.
    system = np.block([[weighted @ members, np.ones((player_count, 1))], [np.ones(player_count), 0]])
    to_values = np.linalg.solve(system, np.vstack([weighted, np.arange(len(members)) == 1]))[:player_count].T
    to_values[0] -= to_values.sum(axis=0)  # gains are counted from the empty coalition
    return Coalitions(members, np.ascontiguousarray(to_values, dtype=np.float64))


def _enumerate_halves(player_count: int) -> tuple[Matrix, Matrix]:
    """Return one coalition of each complementary pair, with its Shapley kernel weight."""
    halves = np.arange(1, 2 ** (player_count - 1))[:, None] >> np.arange(player_count) & 1
    weights = [
        1 / (math.comb(player_count, size) * size * (player_count - size)) for size in halves.sum(axis=1).tolist()
    ]
    return halves.astype(np.float64), np.array(weights)


def _sample_halves(player_count: int, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """Return every singleton, and larger coalitions with sizes in proportion to their kernel weight."""
    sample_count, sizes = 256 + 2 * player_count, np.arange(2, player_count - 1)
    cumulative_weights = np.cumsum(1 / (sizes * (player_count - sizes)))
    sampled_sizes = sizes[
        np.searchsorted(cumulative_weights, (np.arange(sample_count) + 0.5) / sample_count * cumulative_weights[-1])
    ]
    halves = np.vstack([np.eye(player_count), rng.permuted(np.arange(player_count) < sampled_sizes[:, None], axis=1)])
    return halves, np.append(
        np.full(player_count, 1 / (player_count * (player_count - 1))),
        np.full(sample_count, cumulative_weights[-1] / (2 * sample_count)),
    )
