"""The keys by which scored rows are grouped: their unit, their day and their segment. No feature depends on them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.accounts import Hashes, mix_bits
from dpxfin.datasets.readers import cells
from dpxfin.datasets.readers.batches import Batch, DataError, Source, convert_to_text
from dpxfin.datasets.schema import Header, Schema

MISSING_DAY = np.iinfo(np.int32).max
MAX_SEGMENT_COUNT = 10_000


def find_file_column(source: Source, schema: Schema, name: str) -> int:
    """Find a column by its name in `source`, or else by its name after the `rename` setting of `schema`.

    Raises:
        DataError: No column, or more than one, matches `name`.
    """
    header, renamed_header = Header(source, {}), Header(source, schema.settings.rename)
    is_renamed = not header.match_columns(name) and renamed_header.match_columns(name)
    return (renamed_header if is_renamed else header).find_column(name)


def hash_strings(strings: pa.Array) -> Hashes:
    """Hash strings to 64 bits, without a Python call for each. The hashes are not cryptographic, and are never stored.

    Args:
        strings: An array of Arrow's string type, without nulls.

    Returns:
        Equal hashes for equal strings, shape [len(strings)].
    """
    _, offset_buffer, content = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(strings) + 1, 4 * strings.offset).astype(np.intp)
    padded_content = np.append(np.frombuffer(content or b"", np.uint8, offsets[-1]), np.zeros(8, np.uint8))
    words = np.ndarray(offsets[-1] + 1, "<u8", padded_content, strides=(1,))  # the eight bytes from each offset
    rows, starts, remaining = np.arange(len(strings)), offsets[:-1], np.diff(offsets)
    hashes = mix_bits(remaining.astype(np.uint64))
    while len(rows):
        excess_bits = (8 * np.clip(8 - remaining, 0, 8)).astype(np.uint64)
        hashes[rows] = mix_bits(hashes[rows] ^ words[starts] << excess_bits)
        is_longer = remaining > 8
        rows, starts, remaining = rows[is_longer], starts[is_longer] + 8, remaining[is_longer] - 8
    return hashes


def hash_units(batch: Batch, columns: Sequence[int], row_offset: int) -> Hashes:
    """Hash each row's customer or account, with ids normalized as in training.

    Args:
        batch: The rows.
        columns: The indices of the columns that together identify a unit. The last is the unit's own id.
        row_offset: The number of rows before `batch`.

    Returns:
        Shape [row_count]. Without `columns`, or if its own id is empty, a row is a unit of its own.

    Raises:
        DataError: A spreadsheet has turned an id into a number.
    """
    row_hashes = mix_bits(np.arange(row_offset + 1, row_offset + 1 + len(batch.rows), dtype=np.uint64))
    hashes, is_empty = np.zeros_like(row_hashes), np.ones(len(row_hashes), dtype=bool)
    for column in columns:
        text = read_text(batch, column)
        if (is_empty := np.asarray(pc.binary_length(text)) == 0).any():
            text = pc.if_else(is_empty, "0", text)
        identifiers = cells.read_identifiers(Batch(batch.source, (batch.names[column],), [text], batch.rows), 0)
        hashes = mix_bits(hashes + np.uint64(1)) ^ hash_strings(identifiers)
    return np.where(is_empty, row_hashes, hashes)


def read_text(batch: Batch, column: int) -> pa.Array:
    """Return the column at index `column` of `batch` as trimmed strings, with "" for null.

    Raises:
        DataError: The column has a type without a text form, such as a list.
    """
    try:
        return pc.ascii_trim_whitespace(convert_to_text(batch.cells[column]))
    except pa.ArrowException:
        kind = batch.cells[column].type
        raise DataError(f"{batch.source}, column {batch.names[column]!r}: {kind} cannot be read as text") from None


def convert_to_days(seconds: NDArray[np.float64]) -> NDArray[np.int32]:
    """Convert `seconds` since 1970 to day numbers, with `MISSING_DAY` for NaN."""
    return np.fmin(np.floor(seconds / 86_400), MISSING_DAY).astype(np.int32)


class SegmentEncoder:
    """Numbers the distinct values of one column across batches. `names` maps each value to its number.

    Args:
        column: The column index.
    """

    def __init__(self, column: int) -> None:
        self._column = column
        self.names: dict[str, int] = {}

    def encode_batch(self, batch: Batch) -> NDArray[np.uint16]:
        """Return each row's segment number. Raises `DataError` beyond `MAX_SEGMENT_COUNT` distinct values."""
        encoded = read_text(batch, self._column).dictionary_encode()
        codes = [self.names.setdefault(name, len(self.names)) for name in encoded.dictionary.to_pylist()]
        if len(self.names) > MAX_SEGMENT_COUNT:
            raise DataError(
                f"{batch.source}, column {batch.names[self._column]!r} has more than {MAX_SEGMENT_COUNT:,} distinct "
                "values, which is the limit for a segment. Choose a categorical column, or group its values first."
            )
        return np.array(codes, np.uint16)[np.asarray(encoded.indices)]
