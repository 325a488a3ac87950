"""What is inferred from a table: no single unit changes it, and an ambiguous file names the setting."""

import tomllib
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.schema import Schema, describe_inferred_features
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies

ROW_COUNT = 400
RNG = np.random.default_rng(0)
TIMES = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 300 * 1440, ROW_COUNT), "min"))
AMOUNTS = RNG.normal(500, 3000, ROW_COUNT).round(2)
UNIX_TIMES = (TIMES - pd.Timestamp(0)).dt.total_seconds().astype(int)
SERIAL_DATES = (TIMES - pd.Timestamp("1899-12-30")).dt.total_seconds() / 86_400
AMBIGUOUS_DATES = [f"{1 + row % 12:02}/03/2024" for row in range(100)]
AMBIGUOUS_NUMBERS = [f"{1 + row % 9},{100 + row}" for row in range(100)]
FRAME = pd.DataFrame(
    {
        "amount": AMOUNTS,
        "mcc": RNG.choice(["742", "5411", "6011"], ROW_COUNT),
        "country": RNG.choice(["DE", "US", "FR"], ROW_COUNT),
        "flag": RNG.choice(["true", "false"], ROW_COUNT),
        "y": AMOUNTS > 1500,
    }
)


def read_column(cells, name="x", accounts=None, schema=None, **settings):
    frame = pd.DataFrame({name: list(cells), "constant": 1.0, "y": 0})
    if accounts is None:
        return read_table(frame, DataSettings(label="y", **settings), schema=schema)
    settings = DataSettings(label="y", account="owner", **settings)
    return read_table(frame.assign(owner=accounts), settings, unit="account", history=False)


def try_reading(*arguments, **options):
    try:
        return read_column(*arguments, **options)
    except DataError:
        return None


def format_german(amount):
    return f"{abs(amount):,.2f}".translate(str.maketrans(",.", ".,"))


# The name, the initial cells, and the cell that is added repeatedly until the inference has changed.
GROWING_COLUMNS = {
    "date order": ("x", ["03/03/2024"] * 40, "13/03/2024", 8),
    "decimal mark": ("x", ["7"] * 40, "1,5", 8),
    "flag": ("x", ["Y", "N"] * 20, "U", 3),
    "compact time": ("x", [""] * 40, "20240528", 3),
    "compact time among numbers": ("x", ["20240528", "20240529"] * 2, "5", 8),
    "Unix time": ("booked", [""] * 40, "1716885000", 3),
    "named identifier": ("belegnr", [str(number) for number in range(100)], "5", 16),
    "unnamed identifier": ("x", [str(number) for number in range(900)] + ["5"] * 45, "5", 13),
}


@verifies("TRN-1")
@pytest.mark.parametrize("rows_per_unit", [None, 60], ids=["transaction", "account"])
@pytest.mark.parametrize("case", GROWING_COLUMNS)
def test_added_unit_never_turns_one_reading_into_another(case, rows_per_unit):
    name, cells, added_cell, max_unit_count = GROWING_COLUMNS[case]
    tables = []
    for unit_count in range(max_unit_count + 1):
        added_accounts = np.repeat(np.arange(unit_count), rows_per_unit or 1) + len(cells)
        accounts = rows_per_unit and [*range(len(cells)), *added_accounts]
        tables.append(try_reading(cells + [added_cell] * len(added_accounts), name, accounts))
    assert tables[0].schema != tables[-1].schema
    for smaller, larger in pairwise(tables):
        if smaller and larger:
            assert smaller.schema == larger.schema
            assert_array_equal(smaller.values, larger.values[: len(smaller)])


@verifies("TRN-1")
def test_identifier_does_not_appear_with_one_more_row():
    tables = [try_reading(range(row_count), "txn_no") for row_count in (88, 89, 90)]
    assert [table and table.schema.identifiers for table in tables] == [(), None, ("txn_no",)]


@verifies("TRN-1")
@pytest.mark.parametrize(
    ("cells", "added_cell", "setting"),
    [
        (AMBIGUOUS_NUMBERS, "1,234.50", "decimal"),
        (AMBIGUOUS_NUMBERS, "1,5", "decimal"),
        (AMBIGUOUS_DATES[:12], "13/03/2024", "date_order"),
        (AMBIGUOUS_DATES, "03/13/2024", "date_order"),
    ],
)
def test_one_unit_does_not_resolve_ambiguous_cells(cells, added_cell, setting):
    with pytest.raises(DataError, match=f"column 'x'.*two ways. Set {setting}"):
        read_column([*cells, added_cell])
    with pytest.raises(DataError, match=f"two ways. Set {setting}"):
        read_column(cells + [added_cell] * 50, accounts=[*range(len(cells)), *[999] * 50])
    assert len(read_column(cells + [added_cell] * 10)) == len(cells) + 10


@verifies("TRN-1")
def test_receiving_account_does_not_resolve_dates_of_customer_unit(payments):
    frame = payments[:150].assign(Timestamp=AMBIGUOUS_DATES + ["13/03/2024"] * 50).astype(str)
    frame.iloc[100:, 4] = "ABC"
    assert read_table(frame, unit="account").schema.date_orders == {"Timestamp": "day-first"}
    with pytest.raises(DataError, match="date_order"):
        read_table(frame, unit="customer")


def test_training_formats_are_stored_and_apply_unless_file_shows_others(tmp_path):
    def store_schema(cells):
        return Schema.model_validate_json(read_column(cells).schema.model_dump_json())

    numbers, dates = store_schema(map(format_german, AMOUNTS)), store_schema(TIMES.dt.strftime("%d/%m/%Y"))
    assert describe_inferred_features(numbers) == ["decimal mark: ','"]
    assert describe_inferred_features(dates) == ["date orders: 'x' is day-first"]
    assert read_column(["1.877"], schema=numbers).values[0, 0] == 1877
    assert_allclose(read_column(["1.877", "2.5"], schema=numbers).values[:, 0], [1.877, 2.5])
    assert read_column(["01/03/2024"], schema=dates).values[0, 1] == 4  # a Friday
    assert read_column(["01/03/2024", "01/13/2024"], schema=dates).values[0, 1] == 2
    with pytest.raises(DataError, match="date_order"):
        read_column([*AMBIGUOUS_DATES, "03/13/2024"], schema=dates)
    (tmp_path / "a.csv").write_text("x,constant,y\n1.877,1,0\n")
    with pytest.raises(DataError, match=r"'1\.877' can be read in two ways"):
        read_table(tmp_path / "a.csv", schema=numbers)


@pytest.mark.parametrize(
    ("negative", "positive", "credit_sign"),
    [("{} CR", "{}", "negative"), ("{} S", "{} H", "positive"), ("{}D", "{}C", "positive"), ("D {}", "{}", "positive")],
)
def test_ambiguous_sign_marks_need_credit_sign(negative, positive, credit_sign):
    cells = [(negative if amount < 0 else positive).format(format_german(amount)) for amount in AMOUNTS]
    with pytest.raises(DataError, match=r"column 'x': '.*\d.*credit_sign"):
        read_column(cells)
    assert_allclose(read_column(cells, credit_sign=credit_sign).values[:, 0], AMOUNTS, rtol=1e-6)


def test_unmarked_amounts_in_later_file_make_credit_marks_ambiguous(tmp_path):
    for name, mark in [("1.csv", " CR"), ("2.csv", "")]:
        (tmp_path / name).write_text(f"x,y\n1.50{mark},0\n2.50{mark},1\n")
    with pytest.raises(DataError, match="credit_sign"):
        read_table(tmp_path, DataSettings(label="y"))


@pytest.mark.parametrize("cells", [AMOUNTS, TIMES, FRAME["country"]], ids=["number", "time", "text"])
def test_spreadsheet_text_formula_reads_as_its_value(cells):
    assert read_column(f'="{cell}"' for cell in cells).digest() == read_column(cells).digest()


@pytest.mark.parametrize("separator", "/-.")
def test_leading_two_digit_year_needs_date_order(separator):
    cells = TIMES.dt.strftime(separator.join(["%y", "%m", "%d %H:%M"]))
    with pytest.raises(DataError, match=r"column 'x': '24.*may start with the year"):
        read_column(cells)
    assert_array_equal(read_column(cells, time="x", date_order="year-first").times, UNIX_TIMES)
    assert_array_equal(
        read_column(TIMES.dt.strftime(separator.join(["%d", "%m", "%y %H:%M"])), time="x").times, UNIX_TIMES
    )


NUMERIC_TIMES = {
    "compact": TIMES.dt.strftime("%Y%m%d%H%M%S"),
    "compact minutes": TIMES.dt.strftime("%Y%m%d%H%M").astype(float),
    "seconds": UNIX_TIMES,
    "milliseconds": (1000 * UNIX_TIMES).astype(str),
    "nanoseconds": 10**9 * UNIX_TIMES,
    "serial": SERIAL_DATES,
}


@pytest.mark.parametrize("form", NUMERIC_TIMES)
def test_numeric_times_read_as_times_or_name_types(form):
    cells, expected = NUMERIC_TIMES[form], read_column(TIMES).digest()
    assert read_column(cells, "booked").digest() == read_column(cells, types={"x": "time"}).digest() == expected
    assert read_column(cells, "amount").schema.columns[0].kind == "number"
    if not form.startswith("compact"):
        with pytest.raises(DataError, match=r"column 'x': '\d.*Unix time.*`types`"):
            read_column(cells)
        assert "Unix time" in dpxfin.inspect_table(pd.DataFrame({"x": cells})).columns[0].warnings[0]


def test_unix_time_is_converted_to_time_zone():
    assert read_column([1719828000] * 2, "booked", time_zone="Europe/Berlin").values[0, 0] == 12


@pytest.mark.parametrize("words", [("true", "false"), ("Y", "N"), (True, False), ("1", "no")])
def test_flag_words_read_as_zero_and_one(words):
    actual, expected = read_column([None, *words] * 5), read_column([None, 1, 0] * 5)
    assert (actual.schema, actual.digest()) == (expected.schema, expected.digest())


def test_flag_word_among_other_numbers_is_rejected():
    with pytest.raises(DataError, match="'N' is not a number"):
        read_column(["N", "5", "6", "7"])


def test_column_whose_first_file_has_one_flag_letter_is_text(tmp_path):
    pd.DataFrame({"sex": ["F", "M"] * 5, "y": 0}).to_parquet(tmp_path / "a", partition_cols=["sex"])
    assert read_table(tmp_path / "a", DataSettings(label="y")).schema.columns[0].kind == "text"


@pytest.mark.parametrize("name", ["gap", "belegnr"])
@pytest.mark.parametrize("accounts", [None, np.arange(2000) // 2], ids=["transaction", "account"])
def test_running_identifier_with_gaps_is_omitted(name, accounts):
    numbers = np.cumsum(np.random.default_rng(0).integers(1, 5, 2000))
    assert read_column(numbers, name, accounts).schema.identifiers == (name,)


def test_sorted_measurement_is_not_an_identifier():
    assert not read_column(np.sort(np.random.default_rng(0).lognormal(10, 1, 2000).astype(int))).schema.identifiers


@pytest.mark.parametrize(
    ("cell", "remedy"), [("1,5", r"decimal mark '\.'\. Correct it, or set decimal"), ("#VALUE!", "spreadsheet error")]
)
def test_invalid_amount_gets_remedy_for_its_cause(cell, remedy):
    with pytest.raises(DataError, match=remedy) as error:
        read_column([*map(str, AMOUNTS), cell])
    assert "`text`" not in str(error.value)


def test_directories_and_globs_read_as_one_table(tmp_path):
    def compute_digest(data):
        return read_table(data, DataSettings(label="y")).digest()

    frame = FRAME[["amount", "y", "country"]].sort_values("country")
    frame.to_parquet(tmp_path / "hive", partition_cols=["country"], index=False)
    for name in ("spark", "text"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "_SUCCESS").touch()
    for index, part in enumerate([frame[:0], frame[:200], frame[200:]]):
        part.to_csv(tmp_path / f"text/{index}.csv", index=False)
        amounts = pa.array(part["amount"].map("{:.2f}".format).tolist(), pa.string()).cast(pa.decimal128(9 + index, 2))
        table = pa.Table.from_pandas(part, preserve_index=False).set_column(0, ["amount", "Amount"][index % 2], amounts)
        pq.write_table(table, tmp_path / f"spark/part-{index}.parquet")
    (tmp_path / "joined.csv").write_text("".join(path.read_text() for path in sorted(tmp_path.glob("text/*.csv"))))
    for name in ("hive", "hive/*", "hive/*/*.parquet", "spark", "spark/*", "text", "joined.csv"):
        assert compute_digest(tmp_path / name) == compute_digest(frame)
    assert dpxfin.inspect_table(tmp_path / "spark").row_count == ROW_COUNT


@pytest.fixture(scope="module", params=["logistic", "trees"])
def run(request, tmp_path_factory):
    options = {"banks": 1, "epsilon": 50, "seed": 0, "config": {"rounds": 2, "data": {"text": ["mcc"]}}}
    return dpxfin.train(
        FRAME, out=tmp_path_factory.mktemp("run") / "run", label="y", model=request.param, **options
    ).path


def test_score_matches_grouped_codes_and_numeric_flags(run):
    frame = FRAME.assign(mcc=FRAME["mcc"].astype(int).map("{:,}".format), flag=(FRAME["flag"] == "true") * 1)
    assert_array_equal(dpxfin.score(run, frame), dpxfin.score(run, FRAME))


@pytest.mark.parametrize(
    ("name", "mapping"), [("country", {"DE": "DEU", "FR": "FRA"}), ("flag", {"true": "-1", "false": "0"})]
)
def test_score_rejects_other_spelling_until_it_is_mapped(run, name, mapping):
    frame = FRAME.replace({name: mapping})
    with pytest.raises(DataError, match=f"column '{name}'.*such as '(DEU|FRA|-1)'.*`values`"):
        dpxfin.score(run, frame)
    config = {"data": {"values": {name: {new: old for old, new in mapping.items()}}}}
    assert_array_equal(dpxfin.score(run, frame, config=config), dpxfin.score(run, FRAME))


def test_unknown_amlworld_payment_formats_are_rejected(finished_run, payments):
    frame = payments.assign(**{"Payment Format": "SEPA"})
    for read in (read_table, lambda data: dpxfin.score(finished_run.path, data)):
        with pytest.raises(DataError, match=r"'Payment Format'.*'SEPA'.*`values`"):
            read(frame)


def test_inspect_lists_every_kind_of_mismatch(run):
    frame = FRAME.drop(columns="mcc").assign(amount="abc", country="XX")
    amount, mcc, country = dpxfin.inspect_table(frame, release=run).mismatches
    assert ("not a number" in amount, "absent" in mcc, "'XX'" in country) == (True, True, True)


def test_inspect_offers_settings_for_ambiguous_formats():
    frame = pd.DataFrame({"booked": AMBIGUOUS_DATES, "amount": AMBIGUOUS_NUMBERS, "y": 0})
    section = dpxfin.inspect_table(frame, label="y").data_section
    for line in ('decimal = ","', 'date_order = "day-first"'):
        section = section.replace(f"# {line}", line)
    assert read_table(frame, DataSettings(**tomllib.loads(section)["data"])).values[0, 2] == np.float32(1.1)
