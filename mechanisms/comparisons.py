"""Exact comparison of a uniform real number with a transcendental one, where float64 cannot decide it."""

from collections.abc import Callable
from decimal import Context, Decimal, localcontext

import numpy as np

from dpxfin.spec import implements

_BITS_PER_REFINEMENT = 62
_GUARD_DIGITS = 30

type Interval = tuple[Decimal, Decimal]


class LazyUniform:
    """A uniform real number of which only the leading bits have been drawn.

    Args:
        numerator: The drawn bits. The number lies in [numerator, numerator + 1) / 2**bit_count. It may be negative.
        bit_count: The number of drawn bits after the binary point.
    """

    def __init__(self, numerator: int, bit_count: int) -> None:
        self.numerator, self.bit_count = numerator, bit_count

    def draw_bits(self, rng: np.random.Generator) -> None:
        """Draw further bits from `rng`."""
        self.numerator = (self.numerator << _BITS_PER_REFINEMENT) + int(rng.integers(1 << _BITS_PER_REFINEMENT))
        self.bit_count += _BITS_PER_REFINEMENT

    def get_interval(self) -> Interval:
        """Return the two ends of the interval that holds the number, in the current decimal context."""
        denominator = Decimal(1 << self.bit_count)
        return self.numerator / denominator, (self.numerator + 1) / denominator


@implements("MEC-11")
def is_below(uniform: LazyUniform, bound_threshold: Callable[[], Interval], rng: np.random.Generator) -> bool:
    """Decide whether `uniform` is below a threshold, drawing bits until their intervals are disjoint.

    Args:
        uniform: A number in [0, 1) or a non-negative multiple of one.
        bound_threshold: Returns a lower and an upper bound on the threshold, computed in the current decimal context.
            It is called once per refinement.
        rng: The source of further bits.

    Returns:
        The result of the comparison in exact arithmetic.
    """
    while True:
        with localcontext(Context(prec=uniform.bit_count + _GUARD_DIGITS)):
            tolerance = 1 + Decimal(10) ** -uniform.bit_count
            (lower, upper), (min_threshold, max_threshold) = uniform.get_interval(), bound_threshold()
            if upper * tolerance < min_threshold:
                return True
            if lower > max_threshold * tolerance:
                return False
        uniform.draw_bits(rng)
