"""The server's correction of the output bias. Clipping discounts the positives, so a trained network scores too low."""

import math

import numpy as np

from dpxfin.federation.aggregation import statistics
from dpxfin.federation.messages import CalibrationRequest, Transport
from dpxfin.federation.server import Server
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

MAX_CORRECTION = 2.0  # in log-odds
_PRIOR_VARIANCE = 1.0  # of the correction


@implements("TRN-16")
def query_bias_correction(transport: Transport, server: Server) -> float:
    """Query the banks' sums of labels and scores under the trained network.

    Args:
        transport: Delivers the query.
        server: The server after the last round. Its model must be the built-in network.

    Returns:
        The offset to the margins, in addition to the hyperparameters' `margin_shift`. It is 0 without a valid response.
    """
    plan, hyperparameters, parameters = server.plan, server.hyperparameters, server.model.copy()
    parameters[-1] += hyperparameters.margin_shift
    if not np.isfinite(parameters).all():  # the training diverged, and every bank would reject the request
        return 0.0
    responses = transport.request_histograms(CalibrationRequest(parameters, server.encoding))
    is_valid = [statistics.is_valid_response(responses.get(name), CalibrationRequest.size) for name in transport.names]
    if not any(is_valid):
        return 0.0
    sums = statistics.stack_responses(responses, transport.names, CalibrationRequest.size)[is_valid]
    totals, noise_std = pool_sums(sums, hyperparameters.expected_batch_sizes[is_valid], plan.calibration_noise_std)
    return estimate_bias_correction(totals, noise_std, plan.max_positive_count)


@implements("TRN-16")
def pool_sums(sums: Matrix, sizes: Vector, noise_std: float) -> tuple[Vector, float]:
    """Add up the banks' sums, with each bank's sums bounded by its size and by the median bank.

    Args:
        sums: Noised sums of labels and scores, shape [bank_count, 2].
        sizes: Each bank's positive self-reported size, shape [bank_count].
        noise_std: Standard deviation of the noise in one sum of one bank.

    Returns:
        The two totals, and the standard deviation of their noise.
    """
    weights = np.minimum(1, statistics.compute_size_limit(sizes, 0) / sizes)
    margin, sizes = statistics.NOISE_MARGIN * noise_std, sizes[:, None]
    median_rates = np.median((np.maximum(sums, 0) + noise_std) / sizes, axis=0)
    bounded_sums = np.clip(sums, -margin, statistics.MAX_CLASS_FRACTION_RATIO * median_rates * sizes + margin)
    return weights @ bounded_sums, noise_std * float(np.linalg.norm(weights))


@implements("TRN-16")
def estimate_bias_correction(totals: Vector, noise_std: float, max_positive_count: int) -> float:
    """Estimate the log ratio of positives to scores, shrunk toward 0 by its noise.

    Args:
        totals: The number of positives divided by `max_positive_count`, and the sum of the scores.
        noise_std: Standard deviation of the noise in each total.
        max_positive_count: The number of positive rows that counts for one unit.

    Returns:
        The offset to the margins, within ±`MAX_CORRECTION`.

    >>> round(estimate_bias_correction(np.array([50.0, 100.0]), noise_std=0, max_positive_count=4), 3)
    0.693
    """
    if totals.min() <= 2 * noise_std:
        return 0.0
    variance = float(np.sum((noise_std / totals) ** 2))
    log_ratio = math.log(max_positive_count * totals[0]) - math.log(totals[1])
    return float(np.clip(log_ratio / (1 + variance / _PRIOR_VARIANCE), -MAX_CORRECTION, MAX_CORRECTION))
