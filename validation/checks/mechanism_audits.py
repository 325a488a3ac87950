"""Audits of the Gaussian and Laplace mechanisms over repeated trials.

Each attack's threshold is fixed before any sample is drawn. The mechanisms are called through their module, so that
a defect planted there is audited too.
"""

import numpy as np

from dpxfin import accounting, mechanisms
from dpxfin.spec import implements
from dpxfin.validation.attacks.bounds import bound_epsilon_from_trials, bound_mu_from_trials, require_error_rate
from dpxfin.validation.checks.audit_result import PrivacyClaim
from dpxfin.validation.checks.result import Check

TRIAL_COUNT = 500_000  # with the record, and as many without


def audit_mechanisms(rng: np.random.Generator, *, false_alarm_rate: float) -> list[Check]:
    """Audit the Gaussian mechanism, and L1 clipping with Laplace noise.

    Args:
        rng: The source of the noise.
        false_alarm_rate: An upper bound on the probability that correct code fails any of the checks.

    Returns:
        One check for each mechanism.

    Raises:
        ValueError: `false_alarm_rate` is not strictly between 0 and 1.
    """
    rate_per_audit = require_error_rate("false_alarm_rate", false_alarm_rate) / 2
    return [_audit_gaussian(rng, rate_per_audit), _audit_laplace(rng, rate_per_audit)]


@implements("AUD-7")
def _audit_gaussian(rng: np.random.Generator, false_alarm_rate: float) -> Check:
    epsilon, delta, sensitivity = 4.0, 1e-5, 2.0
    noise_std = accounting.gaussian_noise_std(epsilon=epsilon, delta=delta, sensitivity=sensitivity)

    def count_positive_guesses(value: float) -> int:
        released = mechanisms.gaussian_mechanism(np.full(TRIAL_COUNT, value), noise_std=noise_std, rng=rng)
        return int(np.count_nonzero(released > sensitivity / 2))

    false_positives, false_negatives = count_positive_guesses(0.0), TRIAL_COUNT - count_positive_guesses(sensitivity)
    mu = bound_mu_from_trials(
        false_positives=false_positives,
        false_negatives=false_negatives,
        trials=TRIAL_COUNT,
        error_rate=false_alarm_rate,
    )
    lower_bound = accounting.gaussian_epsilon(mu=mu, delta=delta) if mu > 0.0 else 0.0
    claim = PrivacyClaim(
        name="audits.gaussian_mechanism",
        title="Audit of the Gaussian mechanism",
        method=(
            f"The attacker sees one release of 0 or of {sensitivity:g}, with the noise that the accountant calibrates, "
            "and guesses the nearer. The bound assumes Gaussian-shaped noise, which the sampler checks test."
        ),
        formulas=("MEC-9", "AUD-2", "AUD-7"),
        epsilon=epsilon,
        delta=delta,
    )
    return _build_check(claim, lower_bound, false_positives, false_negatives, false_alarm_rate)


@implements("AUD-7")
def _audit_laplace(rng: np.random.Generator, false_alarm_rate: float) -> Check:
    epsilon, clip_norm, width = 1.0, 2.0, 4
    threshold = 0.99 * clip_norm / width  # just under a clipped entry, so that a release with no noise is detected too

    def count_positive_guesses(entry: float) -> int:
        clipped = mechanisms.clip_l1(np.full((TRIAL_COUNT, width), entry), clip_norm=clip_norm)
        released = mechanisms.laplace_mechanism(clipped, sensitivity=clip_norm, epsilon=epsilon, rng=rng)
        return int(np.count_nonzero((released >= threshold).all(axis=1)))

    # Equal entries maximize the ratio of the L1 to the L2 norm, and so the effect of clipping in the wrong norm.
    false_positives, false_negatives = count_positive_guesses(0.0), TRIAL_COUNT - count_positive_guesses(10 * clip_norm)
    lower_bound = bound_epsilon_from_trials(
        false_positives=false_positives,
        false_negatives=false_negatives,
        trials=TRIAL_COUNT,
        delta=0.0,
        error_rate=false_alarm_rate,
    )
    claim = PrivacyClaim(
        name="audits.laplace_mechanism",
        title="Audit of L1 clipping with Laplace noise",
        method=(
            f"The attacker sees one clipped, noised vector of {width} equal entries, either zero or far outside the "
            f"ball, and guesses the second if every entry is at least {threshold:g} (the clip norm is {clip_norm:g}). "
            "The bound assumes nothing about the shape of the noise."
        ),
        formulas=("MEC-2", "MEC-8", "AUD-1", "AUD-7"),
        epsilon=epsilon,
        delta=0.0,
    )
    return _build_check(claim, lower_bound, false_positives, false_negatives, false_alarm_rate)


def _build_check(
    claim: PrivacyClaim, bound: float, false_positives: int, false_negatives: int, false_alarm_rate: float
) -> Check:
    counts = {"trials": TRIAL_COUNT, "false_positives": false_positives, "false_negatives": false_negatives}
    return claim.evaluate_bound(bound, f"Over {TRIAL_COUNT:,} trials a side", false_alarm_rate, metrics=counts)
