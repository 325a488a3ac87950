"""Each round mechanism against a closed form, with a noise stream that records its calls and adds a constant."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.accounting import Gaussian, PoissonGaussian
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.round_mechanisms import BankState, select_mechanism_type
from dpxfin.federation.settings import TrainingSettings
from dpxfin.mechanisms import NoiseSource, NoiseStream
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.trees.forest import TREE_SIZE
from dpxfin.spec import verifies

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GRADIENTS, UPDATE, TREES = {"model": "logistic"}, {"model": "logistic", "noise_on": "update"}, {"model": "trees"}
LABELS = np.arange(10) >= 3


class RecordingStream(NoiseStream):
    def __init__(self, labels, rng, calls):
        super().__init__(labels, rng)
        self.calls = calls

    def sample_uniforms(self, size):
        self.calls.append((self.labels, size))
        return np.arange(size) / size

    def add_grid_noise(self, sums, grid):
        self.calls.append((self.labels, grid))
        return sums + 2**grid.log2_std

    def add_gaussian_noise(self, values, *, noise_std, sensitivity):
        self.calls.append((self.labels, noise_std, sensitivity))
        return values + noise_std


class RecordingSource(NoiseSource):
    def __init__(self):
        super().__init__()
        self.calls = []

    def create_stream(self, labels, rng):
        return RecordingStream(labels, rng, self.calls)


def create_encoding(source=1, stop=9.0):
    """One feature, which is 1 where the raw feature `source` is in [1, stop) and 0 where it is 0."""
    return Encoding(np.array([source]), np.array([[0], [1], [stop], [0], [1]], dtype=np.float32))


def create_state(account_hashes=None, precision="float32"):
    rows = BankRows(np.tile(np.float32([9, 1]), (10, 1)), LABELS, account_hashes)
    return BankState("north", rows, RecordingSource(), lambda width: Network(width, ()), Execution(precision=precision))


def create_mechanism(settings, min_noise_multiplier=3.0, **overrides):
    defaults = {"method": "dp-fedavg", "rounds": 2, "local_steps": 1, "sample_rate": 1, "clip_norm": 0.25}
    settings = TrainingSettings(**defaults | {"trees_per_round": 4} | settings | overrides)
    return select_mechanism_type(settings)(settings, min_noise_multiplier, 0.25)


def create_request(settings, expected_batch_size=4.0, **changes):
    parameters = np.zeros(4 * TREE_SIZE if settings is TREES else 2)
    return replace(TrainRequest(1, parameters, create_encoding(), 0.5, (1, 1), expected_batch_size, 0.5), **changes)


@verifies("TRN-9", "TRN-11", "TRE-4")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GRADIENTS, PoissonGaussian(sample_rate=0.2, noise_multiplier=3, count=5)),
        (UPDATE, Gaussian(noise_multiplier=1.5)),
        (TREES, Gaussian(noise_multiplier=3, count=4)),
    ],
)
def test_event_charges_minimum_noise(settings, expected):
    assert create_mechanism(settings, sample_rate=0.2, local_steps=5).event == expected
    assert create_mechanism(settings, min_noise_multiplier=0.0).event is None


@verifies("TRN-4")
def test_dpsgd_adds_noise_to_sum_of_clipped_gradients():
    state = create_state()
    response = create_mechanism(GRADIENTS).compute_response(create_request(GRADIENTS), state)
    ((labels, grid),) = state.noise_source.calls
    assert (labels, grid.noise_multiplier) == (("bank", "north", "round-2"), pytest.approx(6))
    clipped_sum = (3 - 7) * 0.25 / math.sqrt(2)
    assert_allclose(response, [-0.5 / 4 * (clipped_sum + 6 * 0.25)] * 2, rtol=1e-3)


@verifies("TRN-11")
def test_update_perturbation_adds_noise_to_clipped_update():
    state, start = create_state(), np.array([2.0, -2.0])
    response = create_mechanism(UPDATE).compute_response(create_request(UPDATE, parameters=start), state)
    assert state.noise_source.calls == [(("bank", "north", "round-2"), 6 * 0.25, 2 * 0.25)]
    assert_allclose(response, start + 0.25 / math.sqrt(2) + 6 * 0.25, rtol=1e-12)


@verifies("TRN-11")
def test_update_that_overflows_is_zeroed_without_warning(monkeypatch):
    start = np.array([1e308, 0.0])
    monkeypatch.setattr("dpxfin.federation.round_mechanisms.train_locally", lambda *arguments: -start)
    response = create_mechanism(UPDATE, 0.0).compute_response(create_request(UPDATE, parameters=start), create_state())
    assert_array_equal(response, start)


@pytest.mark.parametrize("settings", [GRADIENTS, UPDATE])
@pytest.mark.parametrize(("optimizer", "expected"), [("sgd", 0.5 / 4 * 0.5 * (7 - 3)), ("adam", 0.5)])
def test_fedavg_neither_clips_nor_adds_noise(settings, optimizer, expected):
    state, mechanism = create_state(), create_mechanism(settings, 0.0, method="fedavg", optimizer=optimizer)
    assert_allclose(mechanism.compute_response(create_request(settings), state), [expected] * 2, rtol=1e-6)
    assert not state.noise_source.calls


@verifies("TRE-4")
def test_leaf_sums_get_noise_for_all_trees_of_round():
    state, request = create_state(), create_request(TREES)
    exact, noised = (create_mechanism(TREES, noise).compute_response(request, state) for noise in (0.0, 3.0))
    expected = np.zeros((4, 2, 65))
    expected[:, :, 0] = np.array([0.5 * (3 - 7), 0.25 * 10]) / math.hypot(0.5, 0.25)
    assert_allclose(exact, expected.ravel(), rtol=1e-5)
    assert_array_equal(noised, exact + 6)
    assert state.noise_source.calls == [(("bank", "north", "round-2"), 6, 2)]


@verifies("TRE-7")
def test_subsample_follows_class_rates_and_encoding():
    forest = np.zeros(TREE_SIZE)
    forest[[0, 3]] = 1  # the tree reads raw feature 1, and sends its first bin to leaf 1
    state, hessian = create_state(), 0.25 / math.hypot(0.5, 0.25)
    for encoding, sample_rates, expected_row_counts in [
        (create_encoding(), (0.2, 0.8), [0, 2 + 5]),
        (create_encoding(), (1.0, 0.0), [0, 3]),
        (create_encoding(stop=0.5), (1.0, 0.0), [3, 0]),
    ]:
        subsample = state.subsample_rows(encoding, sample_rates)
        assert_allclose(subsample.compute_leaf_sums(forest, 1)[0, 1, :2] / hessian, expected_row_counts, rtol=1e-5)
        assert state.subsample_rows(encoding, sample_rates) is subsample


@verifies("TRN-9")
@pytest.mark.parametrize(
    ("settings", "field", "name", "minimum", "maximum"),
    [
        (GRADIENTS, "round", "round", 0, 1),
        (GRADIENTS, "noise_factor", "noise_factor", 0.25, 1e6),
        (GRADIENTS, "expected_batch_size", "expected_batch_size", 1e-6, 1e12),
        (UPDATE, "learning_rate", "learning_rate", 0, 1e6),
        (GRADIENTS, "sample_rates", "each sample rate", 0, 0.5),
        (TREES, "sample_rates", "each sample rate", 0, 1),
    ],
)
def test_request_field_is_accepted_exactly_within_its_range(settings, field, name, minimum, maximum):
    def validate_value(value):
        request = create_request(settings, **{"sample_rates": (0, 0), field: value})
        if field == "sample_rates":
            request = replace(request, sample_rates=(0, value))
        create_mechanism(settings, sample_rate=0.5).validate_request(request, create_state())

    validate_value(minimum)
    validate_value(maximum)
    for value in (math.nextafter(minimum, -math.inf), math.nextafter(maximum, math.inf), math.nan):
        with pytest.raises(ValueError, match="^" + re.escape(f"{name} must be in [{minimum:g}, {maximum:g}], got")):
            validate_value(value)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (GRADIENTS, {"encoding": create_encoding(source=2)}, r"^each encoding source must be in \[0, 1\], got 2"),
        (GRADIENTS, {"parameters": np.zeros(3)}, r"^parameters must be 2 finite numbers, got shape \(3,\)"),
        (UPDATE, {"parameters": np.array([0, np.inf])}, "^parameters must be 2 finite"),
        (TREES, {"parameters": np.zeros(10 * TREE_SIZE)}, "at most 9 trees"),
        (TREES, {"parameters": np.zeros(3 * TREE_SIZE)}, "4 new trees"),
        (TREES, {"parameters": np.full(4 * TREE_SIZE, 2.0)}, r"input indices must be integers in \[0, 2\)"),
    ],
)
def test_request_that_does_not_fit_model_is_rejected(settings, changes, message):
    create_mechanism(settings).validate_request(create_request(settings, encoding=create_encoding(0)), create_state())
    with pytest.raises(ValueError, match=message):
        create_mechanism(settings).validate_request(create_request(settings, **changes), create_state())


@verifies("MEC-9", "TRN-11", "TRE-4")
@pytest.mark.parametrize(("settings", "value_count"), [(UPDATE, 2), (TREES, 4 * 2 * 65)])
def test_noise_is_accepted_up_to_resolution_of_gaussian_mechanism(settings, value_count):
    request, max_noise = create_request(settings, noise_factor=0.25), 2 * 2**28 / math.sqrt(value_count)
    create_mechanism(settings, 0.999 * max_noise).validate_request(request, create_state())
    with pytest.raises(ValueError, match=f"too large for {value_count} values"):
        create_mechanism(settings, 1.001 * max_noise).validate_request(request, create_state())


@verifies("TRN-15")
@pytest.mark.parametrize(
    ("account_hashes", "precision", "rounding_error"),
    [
        (None, "float32", 33 * 2**-23),
        (None, "float64", 33 * 2**-52),
        (np.arange(10, dtype=np.uint64), "float32", 33 * 2**-23 + 5 * 2**-11.5 / 8),
    ],
)
def test_dpsgd_noise_is_accepted_up_to_resolution_of_grid(account_hashes, precision, rounding_error):
    """At the largest standard deviation, 2**50, the clip bound must be at least the rounding norm √2 / 2."""
    state, request = create_state(account_hashes, precision), create_request(GRADIENTS, noise_factor=0.25)
    max_noise = 2**50 / (math.sqrt(2) / 2 * (2 + rounding_error))
    settings = GRADIENTS | {"unit": "transaction" if account_hashes is None else "account"}
    create_mechanism(settings, (1 - 1e-9) * max_noise).validate_request(request, state)
    with pytest.raises(ValueError, match="too large for 2 parameters"):
        create_mechanism(settings, (1 + 1e-9) * max_noise).validate_request(request, state)


@verifies("TRE-4")
def test_each_account_moves_leaf_sums_by_at_most_one():
    """Two sampled accounts, with five and two equal rows, and a third whose rows are not sampled."""
    state = create_state(np.array([1] * 3 + [2] * 5 + [3] * 2, dtype=np.uint64))
    sums = create_mechanism(TREES, 0.0).compute_response(create_request(TREES, sample_rates=(0, 1)), state)
    assert_allclose(np.linalg.norm(sums.reshape(4, -1), axis=1), 2, rtol=1e-4)
