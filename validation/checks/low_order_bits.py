"""An attack on the low-order bits of a bank's responses, which succeeds if noise is added in floating point."""

from dataclasses import replace

import numpy as np

from dpxfin import accounting
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.plan import make_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix
from dpxfin.validation.attacks.bounds import bound_epsilon_from_trials
from dpxfin.validation.checks.canaries import create_one_hot_encoding
from dpxfin.validation.checks.recording import create_bank, create_noise_source
from dpxfin.validation.checks.result import Check, judge_check

_SLOT_COUNT, _ROUND_COUNT = 1000, 200
_EPSILON, _DELTA = 1.0, 1e-5
_WINDOW = 1 / 16  # a sum near 1 reaches it only by cancellation, which leaves its low-order bits zero
_DTYPES = (np.float32, np.float64)


@implements("VAL-19")
def check_low_order_bits(rng: np.random.Generator, *, device: str, false_alarm_rate: float) -> Check:
    """Attack a real bank, and two controls that add the same noise in float32 and float64.

    Args:
        rng: The source of all noise.
        device: The device on which the bank trains.
        false_alarm_rate: The largest probability with which correct code may fail.

    Returns:
        A check that is inconclusive unless the attack refutes the claim of both controls.
    """
    noise_std = accounting.gaussian_noise_std(epsilon=_EPSILON, delta=_DELTA, sensitivity=1.0)
    settings = TrainingSettings(
        method="dp-fedavg",
        model="logistic",
        noise_multiplier=noise_std,
        clip_norm=1.0,
        rounds=_ROUND_COUNT,
        local_steps=1,
        sample_rate=1.0,
        device="cuda" if device == "cuda" else "cpu",
    )
    rows = BankRows(np.arange(_SLOT_COUNT // 2, dtype=np.float32)[:, None], np.ones(_SLOT_COUNT // 2, dtype=bool))
    bank = create_bank(rows, make_plan(settings, (1,)), create_noise_source(rng))
    # With zero weights and a learning rate and batch size of 1, the response is the negated noised sum itself.
    request = TrainRequest(
        0, np.zeros(_SLOT_COUNT + 1), create_one_hot_encoding(_SLOT_COUNT), 1.0, (1.0, 1.0), 1.0, 1.0
    )
    responses = np.array([bank.respond(replace(request, round=index))[:-1] for index in range(_ROUND_COUNT)])
    bound = _bound_epsilon(responses, false_alarm_rate)

    sums, noise = 0.999 * (np.arange(_SLOT_COUNT) < _SLOT_COUNT // 2), rng.normal(0, noise_std, responses.shape)
    control_bound = min(_bound_epsilon(sums.astype(dtype) + noise.astype(dtype), false_alarm_rate) for dtype in _DTYPES)
    return Check(
        "audits.low_order_bits",
        "Attack on the low-order bits of a response",
        judge_check(failed=bound > _EPSILON, conclusive=control_bound > _EPSILON),
        f"Over {responses.size // 2:,} trials a side, the attack shows ε ≥ {bound:.3f} against a claim of ε = "
        f"{_EPSILON:g} for one step. With noise added in floating point it shows ε ≥ {control_bound:.3f}.",
        "The server chooses weights and a learning rate that expose the noised sum. It guesses that a canary is "
        "present if a value near 0 has the trailing zero bits that floating-point cancellation leaves.",
        ("VAL-19", "MEC-13", "AUD-1"),
        {"epsilon_lower_bound": bound, "epsilon_claimed": _EPSILON, "delta": _DELTA, "control": control_bound},
        false_alarm_rate,
    )


def _bound_epsilon(outputs: Matrix, error_rate: float) -> float:
    """Bound ε from below by the better of two rules. The first half of the columns hold a canary."""
    bounds = []
    for dtype in _DTYPES:
        spacing = float(np.finfo(dtype).eps) / 2  # of the floats just below 1
        present, absent = np.hsplit((np.abs(outputs) < _WINDOW) & (outputs.astype(np.float64) % spacing == 0), 2)
        bounds.append(
            bound_epsilon_from_trials(
                false_positives=int(absent.sum()),
                false_negatives=int((~present).sum()),
                trials=present.size,
                delta=_DELTA,
                error_rate=error_rate / len(_DTYPES),
            )
        )
    return max(bounds)
