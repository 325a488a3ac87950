import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dpxfin.datasets.amlworld import HEADER
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table

ROWS = [
    ["2022/09/01 00:21", "010", "80E010140", "10", "80E010140", "1858.96", "Euro", "1858.96", "Euro", "Cash", "0"],
    ["2022/09/13 14:05", "070", "100428660", "011", "80B39E7B0", "0.25", "Bitcoin", "2968.5", "US Dollar", "ACH", "1"],
    ["2022/09/03 23:59", "3402", "80021DAD0", "12", "80021DAD1", "12345678.5", "Yen", "12345678.5", "Yen", "Wire", "0"],
]


def text(rows=ROWS, header=HEADER, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in [header, *rows])


def convert_columns(convert, *columns):
    return [[convert(cell) if column in columns else cell for column, cell in enumerate(row)] for row in ROWS]


def dates(form):
    return convert_columns(lambda cell: pd.Timestamp(cell).strftime(form), 0)


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="table.csv", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, DataSettings(**settings))

    return read_text


def test_measurements_are_the_documented_ones(read):
    table = read(text())
    values = dict(zip([column.name for column in list_inputs(table.schema)], table.values.T.tolist(), strict=True))
    assert values["Same account"] == [1, 0, 0]  # 010 and 10 are one bank, and 80E010140 is text
    assert values["Currency changes"] == [0, 1, 0]
    assert values["Timestamp (hour)"] == [0, 14, 23]
    assert values["Timestamp (weekday)"] == [3, 1, 5]
    assert values["Amount Paid (ln USD)"][0] == pytest.approx(np.log1p(1858.96 * 1.172))
    assert table.labels.tolist() == [False, True, False]


SAVED_AS = {
    "semicolons and decimal commas": text(convert_columns(lambda cell: cell.replace(".", ","), 5, 7), separator=";"),
    "grouped thousands": text(convert_columns(lambda cell: f'"{float(cell):,.2f}"', 5, 7)),
    "grouped ids": text(convert_columns(lambda cell: f'"{int(cell):,}"', 1, 3)),
    "no-break spaces and full stops": text(convert_columns(lambda cell: cell.replace(" ", "\u00a0") + ".", 6, 8, 9)),
    "tabs": text(separator="\t"),
    "mark and CRLF": "\ufeff" + text(end="\r\n"),
    "snake case": text(header=[name.lower().replace(" ", "_") for name in HEADER]),
    "spaces and capitals": text(convert_columns(lambda cell: f" {cell.upper()} ", *range(11))),
    "title": "Payments, September\n\n" + text(),
    "padded title": "\ufeffPayments" + "," * 10 + "\n" + text(),
    "empty rows": text([ROWS[0], [], [""] * 11, ROWS[1], ["  "], ROWS[2], ["", ""]]),
    "index and extra": text([[str(i), *row, "x"] for i, row in enumerate(ROWS)], ["", *HEADER, "Note"]),
    "yes and no": text(convert_columns({"0": "No", "1": "YES"}.get, 10)),
    "true and false": text(convert_columns({"0": "false", "1": "True"}.get, 10)),
    "whole floats": text(convert_columns(lambda cell: f"{float(cell)}", 1, 3, 10)),
    **{
        form: text(dates(form))
        for form in [
            "%Y-%m-%dT%H:%M:%S.000Z",
            "%Y-%m-%d %H:%M:%S+00:00",
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M",
            "%d-%b-%Y %H:%M",
        ]
    },
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_read_table_matches_clean_file(read, form):
    assert read(SAVED_AS[form]).digest() == read(text()).digest()


def test_every_container_reads_alike(tmp_path, payments, payments_file):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(payments_file.read_bytes()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(payments_file, "inner/a.csv")
        archive.writestr("__MACOSX/._a.csv", "litter")
    payments.to_parquet(tmp_path / "a.parquet")
    pd.read_csv(payments_file, dtype={"Account": str, "Account.1": str}).to_excel(tmp_path / "a.xlsx", index=False)
    sources = [payments, pd.read_csv(payments_file), *tmp_path.iterdir()]
    assert {read_table(source).digest() for source in sources} == {read_table(payments_file).digest()}


def replace_cell(row, column, cell):
    return text([[cell if (i, j) == (row, column) else old for j, old in enumerate(r)] for i, r in enumerate(ROWS)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (text([]), "no rows"),
        (text().encode("utf-16"), "not UTF-8"),
        (text([row[:9] + row[10:] for row in ROWS], HEADER[:9] + HEADER[10:]), "no column 'Payment Format'"),
        (replace_cell(1, 7, "12x"), "row 3, column 'Amount Paid': '12x' is not a number"),
        ("Title\n\n" + replace_cell(2, 7, "").replace("\n2022/09/13", "\n \n\n2022/09/13"), "row 8, .* an empty cell"),
        (replace_cell(0, 5, "inf"), "row 2, .*not a finite number"),
        (replace_cell(1, 0, "2022/02/30 10:00"), "row 3, column 'Timestamp'"),
        (replace_cell(2, 10, "2"), "row 4, .*is not a label"),
        (replace_cell(2, 2, "8.00E+05"), "column 'Account'.*Export the column again as text"),
        (text([*ROWS, ROWS[0][:5]]), "row 5: 5 cells where the header has 11"),
        (text([["01/02/2022 10:00", *ROWS[0][1:]]]), "column 'Timestamp'.*date_order"),
        (text([[*ROWS[0][:5], "1,234", "Euro", "1,234", *ROWS[0][8:]]], separator=";"), "two ways.*decimal"),
        (replace_cell(0, 9, "x" * 100_001), "longer than the limit"),
        (",".join(f"c{i}" for i in range(2001)) + "\n", "the limit is 2,000"),
        ("a,b\n1,2\n", "name its label with --label"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_bad_input_is_refused_with_its_cause_and_place(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_date_order_resolves_ambiguous_date(read):
    content = text([["01/02/2022 10:00", *ROWS[0][1:]]])
    days = [read(content, date_order=order).times[0] / 86_400 for order in ("day-first", "month-first")]
    assert days[0] - days[1] == 30


def test_read_table_values_unknown_currency_by_received_amount(read):
    assert read(replace_cell(1, 8, "Zloty")).values[1, 2] == pytest.approx(np.log1p(0.25 * 11874))


def test_rename_maps_column_names(read):
    renamed = text(header=["Booked", *HEADER[1:7], "Betrag", *HEADER[8:]])
    assert read(renamed, rename={"booked": "Timestamp", "Betrag": "Amount Paid"}).digest() == read(text()).digest()


def test_other_tables_get_types_and_lose_row_numbers(read):
    table = read("ID,age,job,seen,y\n1,30,cook,2024-01-05,1\n2,?,Cook ,,0\n3,41,,2024-01-06,0\n", label="Y")
    assert [(c.name, c.kind) for c in table.schema.columns] == [("age", "number"), ("job", "text"), ("seen", "time")]
    assert_array_equal(table.values[:, 0], np.float32([30, MISSING, 41]))
    assert table.values[0, 1] == table.values[1, 1] != table.values[2, 1]


def test_one_stray_cell_is_an_error_and_never_a_change_of_type(read):
    content = "x,y\n1,0\n2,1\nten,0\n"
    with pytest.raises(DataError, match="row 4, column 'x': 'ten' is not a number"):
        read(content, label="y")
    assert read(content, label="y", text=("x",)).schema.columns[0].kind == "text"


def test_amounts_with_a_unit_are_refused_and_not_taken_for_categories(read):
    with pytest.raises(DataError, match=r"row 2, column 'x'.*remove its unit"):
        read("x,y\n1.50 kg,0\n2.0 kg,1\n", label="y")


@pytest.mark.parametrize(("separator", "added"), [(";", ""), (",", '"1,5",1\n')])
def test_no_row_can_change_how_the_others_numbers_are_read(read, separator, added):
    with pytest.raises(DataError, match="two ways"):
        read("x,y\n9.500,0\n1.234,1\n".replace(",", separator) + added, label="y")
    assert read("x;y\n9.500;0\n1,5;1\n", label="y").values[:, 0].tolist() == [9500, 1.5]
    assert read("x,y\n9.500,0\n2,1\n", label="y").values[:, 0].tolist() == [9.5, 2]


def test_read_table_rejects_missing_header(read):
    with pytest.raises(DataError, match="seems to have no header"):
        read("39,Clerk,low\n50,Cook,high\n38,Cook,low\n", label="low", positive="high")


def test_positive_matches_numeric_label(read):
    assert read("x,y\n1,2\n2,2.0\n3,1\n", label="y", positive="2").labels.tolist() == [True, True, False]


def test_read_table_omits_saml_d_label_leak(read):
    content = (
        "Time,Date,Amount,Is_laundering,Laundering_type\n10:35:19,2022-10-07,5,0,Normal\n11:00:00,2022-10-08,6,1,X\n"
    )
    table = read(content, label="Is_laundering")
    assert [column.name for column in table.schema.columns] == ["Time", "Date", "Amount"]
    assert table.values[:, 0].tolist() == [10, 11]


@given(st.integers(0, len(text()) - 1), st.binary(max_size=4), st.integers(0, 30))
def test_read_table_parses_or_names_corrupt_file(tmp_path_factory, position, inserted, removed):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(text().encode()[:position] + inserted + text().encode()[position + removed :])
    try:
        assert np.isfinite(read_table(path).values).all()
    except DataError as error:
        assert "damaged.csv" in str(error)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("quoted", [{5}, {5, 6}, {5, 60}], ids=str)
def test_read_table_rejects_unclosed_quote(read, quoted, end):
    rows = [[str(row), str(row % 2), '"' * (row in quoted) + "rent"] for row in range(100)]
    with pytest.raises(DataError, match=r"row 7, column 'memo'.*opens a quote"):
        read(text(rows, ["amount", "flag", "memo"], end=end), label="flag")


def test_read_table_accepts_multiline_quoted_cell(read):
    rows = [[str(row), str(row % 2), '"1 High St, Flat 2\nLeeds\nUK, LS1"'] for row in range(100)]
    assert len(read(text(rows, ["amount", "flag", "address"]), label="flag")) == 100


@pytest.mark.parametrize(
    ("late", "message"), [(b'1,1,"rent\n', "after row .*never closed"), (b"1,1,caf\xe9\n", "row 9002, is not UTF-8")]
)
def test_read_table_reports_error_in_later_block(read, monkeypatch, late, message):
    monkeypatch.setattr("dpxfin.datasets.readers.text_files._BLOCK_BYTES", 10_000)
    good = b"1,0,rent\n" * 9000
    with pytest.raises(DataError, match=message):
        read(b"amount,flag,memo\n" + good + late + good, label="flag")


@pytest.mark.parametrize(("separator", "late"), [(";", "1.234"), (";", "1,234"), (",", '"1,234"')])
def test_read_table_rejects_late_ambiguous_number(read, separator, late):
    content = text([[str(row % 900), str(row % 2)] for row in range(6000)] + [[late, "1"]], ["amount", "y"], separator)
    with pytest.raises(DataError, match=r"row 6002, column 'amount'.*two ways"):
        read(content, label="y")
    assert read(content, label="y", decimal=",").values[-1, 0] == pytest.approx(1234 if "." in late else 1.234)
