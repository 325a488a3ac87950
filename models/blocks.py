"""Applying a model to blocks of rows, in bounded memory."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dpxfin.runtime.threads import limit_blas_threads, map_ahead


def map_row_blocks(
    function: Callable[[NDArray[np.float32]], NDArray[np.float64]],
    values: NDArray[np.float32],
    block_size: int,
    *,
    parallel: bool = True,
) -> NDArray[np.float64]:
    """Apply `function` to consecutive blocks of rows and concatenate the results.

    Args:
        function: Returns one result per row of a block.
        values: Raw features, shape [row_count, input_count].
        block_size: The maximum number of rows per block.
        parallel: Whether `function` may run on several threads.

    Returns:
        The results in row order, or an empty vector if there are no rows.
    """
    if len(values) == 1:  # starting threads would take longer than the row
        return function(values)
    blocks = (values[start : start + block_size] for start in range(0, len(values), block_size))
    with limit_blas_threads():
        results = list(map_ahead(function, blocks) if parallel else map(function, blocks))
    return np.concatenate(results) if results else np.empty(0)
