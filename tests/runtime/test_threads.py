import threading
from itertools import count, islice

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dpxfin.runtime.threads import limit_blas_threads, map_ahead, prefetch_items


def test_map_ahead_preserves_order_and_bounds_lookahead():
    numbers = count()
    assert list(islice(map_ahead(str, numbers), 50)) == [str(number) for number in range(50)]
    assert next(numbers) <= 55


def test_map_ahead_completes_first_item_before_others():
    assert next(map_ahead(lambda _: threading.current_thread(), range(9))) is threading.current_thread()


def test_map_ahead_raises_errors_in_order():
    def generate_items():
        yield from ("1", "two")
        raise OSError("read failed")

    with pytest.raises(ValueError, match="two"):
        list(map_ahead(int, generate_items()))
    with pytest.raises(OSError, match="read failed"):
        list(map_ahead(len, generate_items()))


def test_blas_limit_is_restored_after_overlapping_callers():
    with threadpool_limits(2, "blas"):
        initial_info, first, second = threadpool_info(), limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        assert threadpool_info() != initial_info
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        assert threadpool_info() == initial_info


@pytest.mark.parametrize("item_count", [0, 1, 5])
def test_prefetch_items_preserves_items_and_order(item_count):
    assert list(prefetch_items(range(item_count))) == list(range(item_count))
