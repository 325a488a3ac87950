"""Ordered, bounded-memory thread parallelism for NumPy and Arrow operations, which release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice
from threading import Lock

import pyarrow as pa
from threadpoolctl import ThreadpoolController

_MAX_THREAD_COUNT = 4  # beyond this, the single thread that parses the file is the bottleneck
_BLAS_LIMIT_LOCK = Lock()


def prefetch_items[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Produce the next item on a background thread while the caller consumes the current one.

    Prefetching starts only when the second item is requested, because many callers read only the first.

    Args:
        items: The items, none of which may be None.

    Yields:
        The same items, in order.
    """
    iterator = iter(items)
    yield from islice(iterator, 1)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, iterator, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, iterator, None)
            yield item


def map_ahead[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Apply `function` to each item on a thread pool, with a lookahead of at most four items.

    The first call completes on the calling thread before any other starts, so it may initialize shared state.

    Args:
        function: A function that is thread-safe after its first call.
        items: The arguments. The iterable may be infinite.

    Yields:
        The results in the order of `items`. Exceptions from `function` and from `items` are raised in that order too.

    >>> list(map_ahead(len, ["a", "bb", "ccc"]))
    [1, 2, 3]
    """
    iterator, thread_count = iter(items), min(pa.cpu_count(), _MAX_THREAD_COUNT)
    yield from map(function, islice(iterator, 1))
    if not (second_items := list(islice(iterator, 1))):  # a pool would take longer to create than one row to score
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Result]] = deque([pool.submit(function, second_items.pop())])
        while True:
            try:
                pending.append(pool.submit(function, next(iterator)))
            except StopIteration:
                break
            except Exception:  # results and exceptions of earlier items precede the iterator's exception
                yield from (future.result() for future in pending)
                raise
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block, so that it does not oversubscribe the cores of a thread pool."""
    with ExitStack() as stack:
        # The limit is process-wide, so only the first of several overlapping callers sets and restores it.
        if _BLAS_LIMIT_LOCK.acquire(blocking=False):
            stack.callback(_BLAS_LIMIT_LOCK.release)
            stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        yield


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
