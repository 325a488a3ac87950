"""The server's side of shared noise. It sees only totals, so it treats the consortium as one bank."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from dpxfin.federation.messages import CalibrationRequest, Request, StatisticsRequest, TrainRequest
from dpxfin.federation.plan import Plan
from dpxfin.federation.responses import ResponseLostError
from dpxfin.federation.round_mechanisms import ModelFactory, SharedDpSgd
from dpxfin.federation.server import RoundSummary
from dpxfin.mechanisms.shared_noise import to_fixed_point
from dpxfin.models.sgd.model import Precision
from dpxfin.models.sgd.training import ParameterUpdater
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

TOTAL_NAME = "total"


@dataclass(frozen=True)
class Total:
    """The result of one sum.

    Attributes:
        values: The sum of the banks' shares.
        bank_names: The banks whose shares it holds.
    """

    values: Vector
    bank_names: Sequence[str]


class SumTransport(Protocol):
    """Carries a request to every bank, and reveals only the sum of their shares."""

    @property
    def names(self) -> Sequence[str]:
        """The names of the banks."""

    def request_total(self, request: Request) -> Total | None:
        """Return the total, or None if the banks spent their shares on an attempt whose total was lost."""


class SummedBanks:
    """A `Transport` with one bank, whose responses follow from the totals of all banks.

    Args:
        transport: Computes the totals.
        plan: The plan that each bank follows.
        model_factory: Builds the model, whose size determines the grid of the gradient sums.
        precision: The floating-point type of the banks' gradients.

    Attributes:
        server_plan: The plan of one bank that adds the noise of all shares.
        records: Which banks contributed to each round.
    """

    names = (TOTAL_NAME,)

    def __init__(self, transport: SumTransport, plan: Plan, model_factory: ModelFactory, precision: Precision) -> None:
        self._transport, self._plan, self._model_factory, self._precision = transport, plan, model_factory, precision
        self.server_plan = plan.scale_noise(math.sqrt(len(transport.names) / plan.settings.min_honest_banks))
        self.records: list[RoundSummary] = []

    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Return the total of a count, histogram or calibration query.

        Raises:
            ResponseLostError: If the total of a query that precedes the rounds is lost.
        """
        if (total := self._transport.request_total(request)) is not None:
            return {TOTAL_NAME: total.values}
        if isinstance(request, CalibrationRequest):
            return {}
        raise ResponseLostError(
            f"the sum of {request.step} was interrupted after the banks had used their shares of its noise, and a "
            "share is never used twice. Start a new run."
        )

    @implements("DDP-7")
    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Return the total leaf sums, or the parameters after one gradient step for each sum. A lost sum is skipped."""
        request, mechanism, totals = requests[TOTAL_NAME], self._plan.mechanism, []
        if isinstance(mechanism, SharedDpSgd):
            model = self._model_factory(request.encoding.width)
            settings, grid = mechanism.choose_step(request, model, self._precision)
            updater = ParameterUpdater(request.parameters, settings, grid)
            for local_step in range(mechanism.sum_count):
                step_request = replace(request, parameters=updater.parameters.copy(), local_step=local_step)
                if (total := self._transport.request_total(step_request)) is not None:
                    updater.apply_sums(to_fixed_point(total.values))
                    totals.append(total)
            responses = {TOTAL_NAME: updater.parameters}
        else:
            totals = list(filter(None, [self._transport.request_total(request)]))
            responses = {TOTAL_NAME: totals[0].values} if totals else {}
        self.records.append(self._summarize_round(totals))
        return responses

    def _summarize_round(self, totals: Sequence[Total]) -> RoundSummary:
        counts = np.array([sum(name in total.bank_names for total in totals) for name in self._transport.names])
        return RoundSummary(counts / max(counts.sum(), 1), np.where(counts, 1.0, np.nan), degenerate=not totals)
