"""Conversion of simulated payments to bank exports, which have one row for each side of a payment."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dpxfin.datasets.accounts import encode_names, hash_names, mix_bits
from dpxfin.datasets.amlworld import CURRENCY_CODES, USD_PER_UNIT
from dpxfin.datasets.schema import AMLWORLD_LABEL

DEFAULT_BANK_COUNT = 10
MAX_BANK_COUNT = 250
EXPORT_SCHEMA = pa.schema(
    {
        "booked_at": pa.timestamp("ms"),
        **dict.fromkeys(("institution", "customer_id", "account_id", "direction", "counterparty_id"), pa.string()),
        "amount": pa.float64(),
        "currency": pa.string(),
        "channel": pa.string(),
        "sar_filed": pa.int8(),
    }
)
EXPORT_ROLES = {
    "label": "sar_filed",
    "bank": "institution",
    "time": "booked_at",
    "customer": "customer_id",
    "account": "account_id",
    "counterparty": "counterparty_id",
    "direction": "direction",
    "amount": "amount",
    "currency": "currency",
}
_CUSTOMER_IDS_PER_ACCOUNT = 0.7  # gives a customer 1.9 accounts on average
_CURRENCY_NAMES = pa.array(list(USD_PER_UNIT))
_CURRENCY_CODES = pa.array(["XBT" if code == "BTC" else code for code in CURRENCY_CODES])


@dataclass(frozen=True)
class ExportConverter:
    """Groups simulated banks into institutions, and each institution's accounts into customers, by their hashes.

    Attributes:
        bank_count: The number of institutions, which are named bank-0, bank-1 and so on.
        account_count: The number of simulated accounts.

    Raises:
        ValueError: `bank_count` is not an integer from 1 to 250.
    """

    bank_count: int
    account_count: int

    def __post_init__(self) -> None:
        if not isinstance(self.bank_count, Integral) or not 1 <= self.bank_count <= MAX_BANK_COUNT:
            raise ValueError(f"banks must be an integer from 1 to {MAX_BANK_COUNT}, got {self.bank_count!r}")

    def convert_batch(self, payments: pa.RecordBatch) -> pa.RecordBatch:
        """Convert `payments` in AMLworld's layout to `EXPORT_SCHEMA`: each outgoing row, then its incoming row."""
        order = np.arange(2 * payments.num_rows).reshape(2, -1).T.ravel()

        def interleave(outgoing: str, incoming: str | None = None) -> pa.Array:
            return pa.concat_arrays([payments[outgoing], payments[incoming or outgoing]]).take(order)

        banks = interleave("From Bank", "To Bank")
        accounts = pc.binary_join_element_wise(banks, interleave("Account", "Account.1"), "-")
        institutions = pc.binary_join_element_wise("bank", _hash_to_range(banks, self.bank_count), "-")
        id_count = max(1, int(_CUSTOMER_IDS_PER_ACCOUNT * self.account_count / self.bank_count))
        columns = [
            interleave("Timestamp"),
            institutions,
            pc.binary_join_element_wise(institutions, _hash_to_range(accounts, id_count), "-C"),
            accounts,
            pa.array(["OUT", "IN"]).take(np.arange(len(order)) & 1),
            accounts.take(np.arange(len(order)) ^ 1),
            interleave("Amount Paid", "Amount Received"),
            _CURRENCY_CODES.take(pc.index_in(interleave("Payment Currency", "Receiving Currency"), _CURRENCY_NAMES)),
            interleave("Payment Format"),
            interleave(AMLWORLD_LABEL),
        ]
        return pa.record_batch(columns, schema=EXPORT_SCHEMA)


def format_export_csv(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes | memoryview]:
    """Yield a CSV header, then the text of each of `batches`, which have `EXPORT_SCHEMA`."""
    yield f"{','.join(EXPORT_SCHEMA.names)}\n".encode()
    text_schema = EXPORT_SCHEMA.set(0, EXPORT_SCHEMA.field(0).with_type(pa.timestamp("s")))
    for batch in batches:
        stream = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(batch.cast(text_schema), stream, options)
        yield memoryview(stream.getvalue())


def _hash_to_range(names: pa.Array, count: int) -> pa.Array:
    """Map each name to a decimal string in [0, count)."""
    codes, distinct_names = encode_names([names])
    return pa.array(mix_bits(hash_names(distinct_names)) % np.uint64(count)).cast(pa.string()).take(codes)
