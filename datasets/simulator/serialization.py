"""Conversion of payment records to AMLworld's columns, and of those columns to its CSV format."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpxfin.datasets.amlworld import PAYMENT_FORMATS, USD_PER_UNIT
from dpxfin.datasets.schema import AMLWORLD_COLUMNS, AMLWORLD_LABEL
from dpxfin.datasets.simulator.accounts import AccountPopulation
from dpxfin.datasets.simulator.payments import PaymentRecords
from dpxfin.datasets.simulator.profile import BITCOIN, CURRENCIES, START_TIME, IntegerArray

_COLUMN_TYPES = [pa.timestamp("ms"), *[pa.string()] * 4, *[pa.float64(), pa.string()] * 2, pa.string(), pa.int8()]
ARROW_SCHEMA = pa.schema(zip((*AMLWORLD_COLUMNS, AMLWORLD_LABEL), _COLUMN_TYPES, strict=True))

_USD_RATES = np.array(list(USD_PER_UNIT.values()))
_FIAT_SUBUNITS, _BITCOIN_SUBUNITS = 100, 1_000_000


def build_record_batch(accounts: AccountPopulation, payments: PaymentRecords) -> pa.RecordBatch:
    """Convert payment records to AMLworld's 11 columns.

    Args:
        accounts: The accounts that `payments` index.
        payments: The records, shape [payment_count].

    Returns:
        A batch with `ARROW_SCHEMA`. Amounts are rounded to a positive number of their currency's subunits.
    """
    payers, payees = np.ascontiguousarray(payments["payer"]), np.ascontiguousarray(payments["payee"])
    columns = [(START_TIME + payments["minute"].astype("timedelta64[m]")).astype("datetime64[ms]")]
    for account_indices in payers, payees:
        columns += [accounts.bank_ids.take(accounts.banks[account_indices]), accounts.ids.take(account_indices)]
    # The paid currency differs from the received one only in a conversion.
    paid_currencies = np.where(payers == payees, accounts.currencies[payers], payments["currency"])
    for currencies in payments["currency"], paid_currencies:
        subunits = np.where(currencies == BITCOIN, _BITCOIN_SUBUNITS, _FIAT_SUBUNITS)
        amounts = np.maximum(np.rint(payments["usd"] / _USD_RATES[currencies] * subunits), 1) / subunits
        columns += [amounts, pa.array(CURRENCIES).take(currencies)]
    columns += [pa.array(PAYMENT_FORMATS).take(payments["format"]), payments["laundering"].astype(np.int8)]
    return pa.record_batch(columns, schema=ARROW_SCHEMA)


def format_csv_rows(batch: pa.RecordBatch) -> pa.Buffer:
    """Format rows in IBM's CSV format, without a header.

    Args:
        batch: Rows with `ARROW_SCHEMA`.

    Returns:
        ASCII text without quoting, with two decimals per amount (six for Bitcoin) and a line feed after each row.
    """
    columns = batch.columns
    timestamps = columns[0].dictionary_encode()  # formatting is slow, and a day has only 1,440 distinct minutes
    formatted = [f"{timestamp:%Y/%m/%d %H:%M}" for timestamp in timestamps.dictionary.to_pylist()]
    columns[0] = pa.array(formatted, pa.string()).take(timestamps.indices)
    for index in map(ARROW_SCHEMA.get_field_index, ("Amount Received", "Amount Paid")):
        columns[index] = _format_amounts(columns[index], currencies=columns[index + 1])
    columns[-1] = pa.array(["0\n", "1\n"]).take(columns[-1])
    lines = pc.binary_join_element_wise(*columns, ",")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines), min_count=0).as_py()]


def _format_amounts(amounts: pa.Array, currencies: pa.Array) -> pa.Array:
    is_bitcoin = pc.equal(currencies, "Bitcoin").to_numpy(zero_copy_only=False)
    subunits = np.where(is_bitcoin, _BITCOIN_SUBUNITS, _FIAT_SUBUNITS)
    quotients, remainders = np.divmod(np.rint(amounts.to_numpy() * subunits).astype(np.int64), subunits)
    # Adding `subunits` zero-pads the remainder after a leading 1, which the decimal point then replaces.
    decimals = pc.binary_replace_slice(_format_integers(remainders + subunits), 0, 1, ".")
    return pc.binary_join_element_wise(_format_integers(quotients), decimals, "")


def _format_integers(integers: IntegerArray) -> pa.Array:
    return pa.array(integers).cast(pa.string())
