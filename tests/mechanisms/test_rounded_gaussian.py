"""Each statistical assertion rejects correct code with probability 1e-6, before its seed is fixed."""

from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from dpxfin.mechanisms import rounded_gaussian, sample_rounded_gaussian
from dpxfin.mechanisms.rounded_gaussian import PEAK_HEIGHT, build_box_table
from dpxfin.spec import verifies

ERROR_RATE = 1e-6
pytestmark = pytest.mark.filterwarnings("error")


def compute_density(x):
    return PEAK_HEIGHT * mpmath.exp(-(mpmath.mpf(x) ** 2) / 2)


def restrict_boxes(monkeypatch, first_box):
    """Make the sampler propose only the boxes from `first_box` on."""
    monkeypatch.setattr(
        rounded_gaussian,
        "generate_random_words",
        lambda size, rng: rng.integers(first_box << 48, 2**64, size, dtype=np.uint64),
    )


@verifies("MEC-12")
def test_boxes_cover_density_once_and_interior_boxes_lie_under_it():
    table = build_box_table.__wrapped__()
    boxes = np.arange(table.tail_index)[table.levels[: table.tail_index] <= PEAK_HEIGHT]
    assert len(table.bins) == len(table.levels) == 2**16
    assert set(table.bins[boxes]) == set(range(-256, 256))
    assert table.interior_count > 0.975 * 2**16
    for bin_index in range(-256, 256):
        in_bin = boxes[table.bins[boxes] == bin_index]
        lowest, highest = sorted(compute_density(edge / 64) for edge in (bin_index, bin_index + 1))
        assert sorted(table.levels[in_bin]) == list(range(len(in_bin)))
        assert len(in_bin) >= highest
        assert (table.levels[in_bin[in_bin < table.interior_count]] + 1 <= float(lowest)).all()
    assert sorted(table.bins[table.tail_index :]) == [*range(-320, -256), *range(256, 320)]
    assert not table.levels[table.tail_index :].any()
    assert all(compute_density(3 + depth) < mpmath.mpf(2) ** -depth for depth in range(1, 501))


@verifies("MEC-12")
@pytest.mark.parametrize("log2_std", [0, 1, 4])
def test_samples_follow_rounded_normal_mass_function(log2_std):
    samples = sample_rounded_gaussian(log2_std, 2_000_000, np.random.default_rng(0))
    limit = int(4.2 * 2**log2_std)
    observed = np.bincount(samples.clip(-limit, limit) + limit)

    def compute_p_value(std):
        edges = np.concatenate([[-np.inf], np.arange(-limit, limit) + 0.5, [np.inf]])
        return stats.chisquare(observed, len(samples) * np.diff(stats.norm.cdf(edges, scale=std))).pvalue

    assert samples.dtype == np.int64
    assert compute_p_value(2**log2_std) > ERROR_RATE > compute_p_value(1.01 * 2**log2_std)


@verifies("MEC-12")
def test_largest_std_keeps_uniform_low_bits():
    samples = sample_rounded_gaussian(50, 200_000, np.random.default_rng(0))
    assert stats.kstest(samples / 2**50, "norm").pvalue > ERROR_RATE
    assert stats.chisquare(np.bincount(samples % 48)).pvalue > ERROR_RATE
    assert len(np.unique(samples)) == len(samples)


@verifies("MEC-12")
def test_tail_boxes_give_normal_tail_at_its_exact_mass(monkeypatch):
    restrict_boxes(monkeypatch, build_box_table().tail_index)
    points, rejected = rounded_gaussian._propose_points(500_000, np.random.default_rng(0))
    accepted = np.delete(points, rejected) / 2**54
    tail_area = PEAK_HEIGHT * np.sqrt(2 * np.pi) * stats.norm.sf(4)
    assert stats.binomtest(len(accepted), len(points), tail_area).pvalue > ERROR_RATE
    assert stats.binomtest(int((accepted > 0).sum()), len(accepted)).pvalue > ERROR_RATE
    assert stats.kstest(np.abs(accepted), stats.truncnorm(4, np.inf).cdf).pvalue > ERROR_RATE
    for side in accepted, -accepted:
        beyond_five = stats.norm.sf(5) / stats.norm.sf(4)
        assert stats.binomtest(int((side > 5).sum()), int((side > 0).sum()), beyond_five).pvalue > ERROR_RATE


@verifies("MEC-12")
def test_rejected_points_are_all_replaced_by_distinct_accepted_points(monkeypatch):
    restrict_boxes(monkeypatch, build_box_table().tail_index)  # 97% are rejected, so the surplus runs out
    samples = sample_rounded_gaussian(40, 1000, np.random.default_rng(0))
    assert len(np.unique(samples)) == 1000
    assert stats.kstest(np.abs(samples) / 2**40, stats.truncnorm(4, np.inf).cdf).pvalue > ERROR_RATE


@verifies("MEC-12")
def test_tail_depth_is_geometric_beyond_one_word():
    class ScriptedGenerator:
        words = iter([[0b1, 0, 0b1100, 0, 0x8000], [0b10, 0], [0b1]])

        def integers(self, high, size):
            words = next(self.words)
            assert (high, size) == (2**16, len(words))
            return np.array(words)

    assert rounded_gaussian._sample_tail_depths(5, ScriptedGenerator()).tolist() == [1, 18, 3, 33, 16]


@verifies("MEC-11", "MEC-12")
def test_exact_test_agrees_with_float_test(monkeypatch):
    rng = np.random.default_rng(0)
    depths = rng.integers(3, size=300)
    x = np.where(depths > 0, 3 + depths + rng.random(300) / 4, rng.uniform(2.9, 3.6, 300)) * rng.choice([-1, 1], 300)
    arguments = (x * 2**54).astype(np.int64), np.where(depths > 0, 0, rng.integers(4, size=300)), depths
    expected = rounded_gaussian._are_under_density(*arguments, np.random.default_rng(1))
    monkeypatch.setattr(rounded_gaussian, "FLOAT_TOLERANCE", np.inf)
    assert_array_equal(rounded_gaussian._are_under_density(*arguments, np.random.default_rng(1)), expected)
    assert 0 < expected[depths == 0].mean() < 1
    assert expected[depths > 0].any()


@verifies("MEC-11", "MEC-12")
@pytest.mark.parametrize("point", [2**54 + 12345, -(2**55) - 1])
def test_point_on_density_is_accepted_in_exact_proportion(point):
    """The drawn bits put the point and its height on the curve, so float64 alone would always decide the same way."""
    with mpmath.workdps(60):
        lowest, highest = sorted(compute_density(mpmath.mpf(point + end) / 2**54) * 2**48 for end in (0, 1))
        height = int((lowest + highest) / 2)
        expected = float(mpmath.quad(lambda d: min(max(d - height, 0), 1), mpmath.linspace(lowest, highest, 50)))
        expected /= float(highest - lowest)
    level, fraction = divmod(height, 2**48)

    class FixedHeightGenerator:
        rng = np.random.default_rng(0)

        def integers(self, high, size=None):
            return self.rng.integers(high) if size is None else np.full(size, fraction)

    arguments = np.full(500, point), np.full(500, level), np.zeros(500, dtype=np.int64)
    accepted = rounded_gaussian._are_under_density(*arguments, FixedHeightGenerator())
    assert 0.01 < expected < 0.99
    assert stats.binomtest(int(accepted.sum()), 500, expected).pvalue > ERROR_RATE


@pytest.mark.parametrize(("log2_std", "size", "name"), [(-1, 1, "log2_std"), (51, 1, "log2_std"), (1, -1, "size")])
def test_sampler_rejects_invalid_arguments(log2_std, size, name):
    assert sample_rounded_gaussian(0, 0, np.random.default_rng(0)).shape == (0,)
    with pytest.raises(ValueError, match=f"^{name} must"):
        sample_rounded_gaussian(log2_std, size, np.random.default_rng(0))


@verifies("MEC-12")
def test_only_boxes_from_first_boundary_box_on_are_tested(monkeypatch):
    table = build_box_table()
    words = np.array([table.interior_count << 48, table.tail_index << 48], dtype=np.uint64).repeat(2)
    words[::2] -= 1
    monkeypatch.setattr(rounded_gaussian, "generate_random_words", lambda size, rng: words)

    def accept_only_tail(points, levels, depths, rng, is_exact):
        return depths > 0

    monkeypatch.setattr(rounded_gaussian, "_are_under_density", accept_only_tail)
    assert rounded_gaussian._propose_points(4, np.random.default_rng(0))[1].tolist() == [1, 2]


@verifies("MEC-12")
def test_tail_ends_at_depth_500_without_overflow(monkeypatch):
    word, depths = build_box_table().tail_index << 48, np.array([500, 501, 1021])
    monkeypatch.setattr(rounded_gaussian, "generate_random_words", lambda size, rng: np.full(size, word, np.uint64))
    monkeypatch.setattr(rounded_gaussian, "_sample_tail_depths", lambda size, rng: depths)
    monkeypatch.setattr(rounded_gaussian, "_are_under_density", lambda *arguments: np.ones(3, dtype=bool))
    points, rejected = rounded_gaussian._propose_points(3, np.random.default_rng(0))
    assert ((points / 2**54).tolist(), rejected.tolist()) == ([503] * 3, [1, 2])


@verifies("MEC-12")
@pytest.mark.parametrize(("distance", "expected"), [(2**-30, True), (2**-30 + 2**-40, False)])
def test_point_within_float_tolerance_of_density_is_decided_exactly(monkeypatch, distance, expected):
    monkeypatch.setattr(rounded_gaussian, "is_exactly_under_density", lambda *arguments: True)
    rng, zeros = SimpleNamespace(integers=lambda high, size: np.full(size, int(distance * high))), np.zeros(1, int)
    assert rounded_gaussian._are_under_density(zeros, zeros + PEAK_HEIGHT, zeros, rng).tolist() == [expected]
