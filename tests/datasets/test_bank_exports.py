import re
import tomllib
import zipfile

import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.readers import text_files, workbooks
from dpxfin.datasets.readers.sources import DataError, open_source
from dpxfin.datasets.schema import Column, Schema
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.table import compute_data_digest, read_table
from dpxfin.federation.hyperparameters import choose_network_hyperparameters
from dpxfin.federation.plan import make_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.sufficiency import estimate_required_positives
from dpxfin.validation.monitoring import compare_with_baseline, make_baseline

FRAME = pd.DataFrame({"amount": [1.5, 2.5, 3.5, 4.5], "city": ["Köln", "Köln", "Nîmes", "Nîmes"], "y": [0, 1, 0, 1]})


def read_column(cells, **settings):
    return read_table(pd.DataFrame({"x": cells, "y": 0}), DataSettings(label="y", **settings))


def compute_digest(data, **settings):
    return read_table(data, DataSettings(label="y", **settings)).digest()


@given(
    st.lists(st.integers(1, 10**8), min_size=2, max_size=4),
    st.sampled_from(["${}", "R$ {}", "{}\u00a0€", "CHF {}", "{} PLN", "{} zł", "₹{}", "usd{}", "{}"]),
    st.sampled_from([("{}", 1), ("-{}", -1), ("({})", -1), ("{}-", -1), ("{} DR", -1), ("{} CR", 1), ("\u2212{}", -1)]),
    st.sampled_from([",.", ".,", "\u2009,", "'."]),
)
def test_read_table_parses_amount_formats(cents, currency, sign, separators):
    numbers = [f"{value / 100:,.2f}".translate(str.maketrans(",.", separators)) for value in cents]
    table = read_column([sign[0].format(currency.format(number)) for number in numbers])
    assert_allclose(table.values[:, 0], sign[1] * np.array(cents) / 100, rtol=1e-6)


@pytest.mark.parametrize("marker", ["\\N", "(null)", "<NA>", "."])
def test_read_table_parses_null_markers(marker):
    assert_array_equal(read_column([marker] * 3 + ["1", "2"]).values[:, 0], np.float32([MISSING] * 3 + [1, 2]))


@given(
    st.integers(0, 10**7),
    st.sampled_from(
        [
            "%Y-%m-%d %H:%M:%S+00",
            "%d%b%Y:%H:%M:%S",
            "%Y-%m-%d-%H.%M.%S.%f",
            "%d-%b-%y %I.%M.%S.%f %p",
            "%b %d %Y %I:%M:%S:000%p",
            "%Y%m%dT%H%M%SZ",
            "%m.%d.%Y %H:%M",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%Y年%m月%d日 %H:%M",
        ]
    ),
)
def test_read_table_parses_timestamp_formats(minutes, time_format):
    times = pd.Timestamp("2010-01-01") + pd.to_timedelta([minutes, minutes + 777], "min")
    table = read_column(times.strftime(time_format), time="x", date_order="month-first")
    assert_array_equal(table.times, read_column(times, time="x").times)


def test_read_table_converts_offsets_to_time_zone():
    values = ["2024-07-01 10:00:00Z", "2024-07-01 15:30:00+05:30", "2024-07-01 05:00:00-05", "2024-07-01 12:00:00"]
    assert read_column(values, time_zone="Europe/Berlin").values[:, 0].tolist() == [12] * 4


def test_reader_version_1_keeps_features_and_serialization():
    schema = Schema(layout="table", label="y", columns=(Column(name="x", kind="time"),))
    assert read_table(pd.DataFrame({"x": ["2024-07-01 15:30:00+05:30"], "y": 0}), schema=schema).values[0, 0] == 15
    assert set(schema.model_dump()) == {"layout", "label", "columns", "settings", "unit", "history"}
    assert not {"time_zone", "encoding", "types", "values"} & set(schema.model_dump()["settings"])


def test_read_table_matches_equivalent_codes():
    assert (
        len(
            set(
                read_column(["742", "742.0", "0742", "A"], types={"x": "text"}, values={"x": {"a": "742"}}).values[:, 0]
            )
        )
        == 1
    )
    assert len(set(read_column(["Y", "yes", "TRUE"]).values[:, 0])) == 1


def test_read_table_adds_elapsed_time_and_omits_running_identifier():
    start = pd.date_range("2024-01-01", periods=200, freq="h")
    frame = pd.DataFrame({"TxnID": 3 * np.arange(200), "a": start, "b": start + pd.Timedelta(hours=36), "y": 0})
    table = read_table(frame, DataSettings(label="y"))
    assert table.schema.identifiers == ("TxnID",)
    assert list_inputs(table.schema)[-1].name == "a to b (days)"
    assert set(table.values[:, -1]) == {1.5}


def test_read_table_reads_lists_globs_directories_and_encodings(tmp_path):
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    FRAME[:2].to_csv(paths[0], index=False, encoding="utf-16")
    FRAME[2:][["y", "city", "amount"]].to_csv(paths[1], index=False, encoding="utf-16")
    FRAME.to_parquet(tmp_path / "parts", partition_cols=["city"])
    for data in (paths, tmp_path / "*.csv", tmp_path / "parts"):
        assert compute_digest(data, encoding="utf-16") == compute_digest(FRAME)


def test_read_table_rejects_second_sheet_and_nested_column(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        for name in ("January", "February"):
            FRAME.to_excel(writer, sheet_name=name, index=False)
    FRAME.assign(rules=[["a"]] * 4).to_parquet(tmp_path / "a.parquet")
    for name, message in [("a.xlsx", "February"), ("a.parquet", "'rules' has the nested type")]:
        with pytest.raises(DataError, match=message):
            compute_digest(tmp_path / name)


@pytest.mark.parametrize("kind", ["constant", "sparse", "missing"])
def test_monitoring_detects_shift_and_accepts_control(kind):
    rng = np.random.default_rng(0)

    def sample_values(is_shifted):
        noise, uniform = rng.normal(size=5000), rng.random(5000)
        return np.float32(
            {
                "constant": np.full(5000, 978 - is_shifted),
                "sparse": np.where(uniform < 0.92, 0, noise + 10 + 5 * is_shifted),
                "missing": np.where(uniform < 0.15 * is_shifted, MISSING, noise),
            }[kind]
        )

    baseline = make_baseline([Column(name="x", kind="number")], sample_values(False)[:, None], np.zeros(5000), None)
    for is_shifted in (False, True):
        counts = [baseline.profiles[0].count(np.zeros(5000)), baseline.profiles[1].count(sample_values(is_shifted))]
        result = compare_with_baseline(baseline, counts, None, budget=0.01, max_psi=0.25, max_recall_drop=0.05)
        assert result.passed != is_shifted


def generate_payments():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"amount": rng.normal(size=4000), "channel": rng.choice(["web", "pos"], 4000), "y": rng.random(4000) < 0.2}
    )


def test_inspect_table_flags_leaks_and_identifiers():
    frame = generate_payments().assign(case=lambda frame: 7.0 * frame["y"], token=[f"k{i}x" for i in range(4000)])
    result = dpxfin.inspect_table(frame, label="y")
    assert [column.name for column in result.columns if column.warnings] == ["case", "token"]
    assert DataSettings(**tomllib.loads(result.data_section)["data"]).ignore == ("case", "token")
    assert "positives: enough" in result.positives_message
    assert "--label" in dpxfin.inspect_table(frame).positives_message


@pytest.mark.parametrize("model", ["logistic", "trees"])
def test_score_rejects_wholly_unseen_or_missing_column(tmp_path, model):
    frame = generate_payments()
    run = dpxfin.train(
        frame, out=tmp_path / "run", label="y", model=model, epsilon=8, config={"rounds": 2}, seed=0
    ).path
    assert dpxfin.inspect_table(frame, release=run).mismatches == ()
    for name, value in [("amount", np.nan), ("channel", "atm"), ("channel", "")]:
        with pytest.raises(DataError, match=name):
            dpxfin.score(run, frame.assign(**{name: value}))
        assert name in dpxfin.inspect_table(frame.assign(**{name: value}), release=run).mismatches[0]


@pytest.mark.parametrize("cells", [["$5.00", "€6.00"], ["5.00 USD", "6.00 CHF"], ["R$ 5.00", "7.00", "($6.00)"]])
def test_read_table_rejects_mixed_currencies(cells):
    with pytest.raises(DataError, match=rf"'x': '{re.escape(cells[-1])}' is in another currency.*`ignore`"):
        read_column(cells)


def test_read_table_rejects_second_currency_in_later_file(tmp_path):
    for name, symbol in [("1.csv", "$"), ("2.csv", "£")]:
        (tmp_path / name).write_text(f"x,y\n{symbol}1.50,0\n{symbol}2.50,1\n")
    with pytest.raises(DataError, match="another currency"):
        compute_digest(tmp_path / "*.csv")


def test_read_table_accepts_symbol_and_code_of_one_currency():
    values = read_column(["€5.00", "6.00 EUR DR", "7.00", "1e1", "null"]).values[:, 0]
    assert_array_equal(values, np.float32([5, -6, 7, 10, MISSING]))


@pytest.mark.parametrize("locale", ["de", "fr", "es", "pt", "it", "nl", "sv", "tr", "ru"])
@pytest.mark.parametrize("date_format", ["long", "dd-MMM-yyyy"])
def test_read_table_parses_month_names(locale, date_format):
    dates = pd.date_range("2024-01-05", periods=12, freq="31D")
    table = read_column([format_date(date, date_format, locale) + " 10:15" for date in dates], time="x")
    assert table.schema.columns[0].kind == "time"
    assert_array_equal(table.times, read_column(dates + pd.Timedelta("10:15:00"), time="x").times)


def test_read_table_rejects_ambiguous_month_name():
    with pytest.raises(DataError, match="listopada"):  # October in Croatian, November in Polish
        read_column(["5 listopada 2024", "6 listopada 2024"])


def test_read_table_joins_exports_with_different_names_and_categories(tmp_path):
    FRAME[:2].to_csv(tmp_path / "1.csv", index=False)
    FRAME[2:].assign(city="NMS").rename(columns={"amount": "Betrag"}).iloc[:, ::-1].to_csv(
        tmp_path / "2.csv", index=False
    )
    settings = {"rename": {"Betrag": "amount"}, "values": {"city": {"NMS": "Nîmes"}}}
    assert compute_digest(tmp_path / "*.csv", **settings) == compute_digest(FRAME)
    with pytest.raises(DataError, match="`rename`"):
        compute_digest(tmp_path / "*.csv")


def test_compute_data_digest_covers_every_file_of_glob(tmp_path):
    digests = set()
    for name, row_count in [("1.csv", 2), ("2.csv", 2), ("2.csv", 3)]:
        FRAME[:row_count].to_csv(tmp_path / name, index=False, encoding="utf-16")
        digests.add(compute_data_digest(tmp_path / "*.csv", DataSettings(encoding="utf-16")))
    assert len(digests) == 3


def test_read_multigraph_applies_encoding(tmp_path):
    from dpxfin.graph.data import GraphLayout, read_multigraph

    simulate(2000, seed=0, prevalence=0.05).write(tmp_path / "a.csv")
    (tmp_path / "b.csv").write_text((tmp_path / "a.csv").read_text(), encoding="utf-16")
    layout = GraphLayout(table=read_table(tmp_path / "b.csv", DataSettings(encoding="utf-16")).schema)
    assert_array_equal(
        read_multigraph(tmp_path / "b.csv", layout).features, read_multigraph(tmp_path / "a.csv").features
    )


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.xlsx", None), ("a.zip", None), ("a.zip", "utf-16"), ("a.csv", "utf-16")]
)
def test_open_source_sample_is_prefix_of_table(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr(workbooks, "_SAMPLE_SHEET_BYTES", 5000)
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 1 << 16)
    frame = pd.DataFrame({"a": [f"k{i}" for i in range(400)], "b": [f"ö{i}\n" + "x" * 3000 for i in range(400)]})
    path = tmp_path / name
    if name == "a.xlsx":
        write_shared_string_workbook(frame, path)
    else:
        frame.to_csv(path, index=False, encoding=encoding)
    source = open_source(path, encoding, sample=True)
    rows = [row for batch in source.batches() for row in zip(*(cells.tolist() for cells in batch.cells), strict=True)]
    assert source.is_truncated
    assert 10 < len(rows) < 100
    assert rows == list(frame[: len(rows)].itertuples(index=False, name=None))


def write_shared_string_workbook(frame, path):
    """The table is in reverse order, so the first rows refer to its last entries."""
    frame.to_excel(path, index=False)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rows = [list(frame.columns), *frame.to_numpy().tolist()]
    strings = [cell for row in rows for cell in row][::-1]
    indices = {text: index for index, text in enumerate(strings)}
    namespace = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    body = "".join("<row>" + "".join(f'<c t="s"><v>{indices[cell]}</v></c>' for cell in row) + "</row>" for row in rows)
    members["xl/worksheets/sheet1.xml"] = f"<worksheet {namespace}><sheetData>{body}</sheetData></worksheet>"
    members["xl/sharedStrings.xml"] = (
        f"<sst {namespace}>" + "".join(f"<si><t>{text}</t></si>" for text in strings) + "</sst>"
    )
    content_type = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    override = b'<Override PartName="/xl/sharedStrings.xml" ContentType="%s"/></Types>' % content_type
    members["[Content_Types].xml"] = members["[Content_Types].xml"].replace(b"</Types>", override)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_inspect_table_reports_amlworld_roles(tmp_path):
    simulate(2000, seed=0, prevalence=0.05).write(tmp_path / "a.csv")
    result = dpxfin.inspect_table(tmp_path / "a.csv")
    assert [column.role for column in result.columns[1:5]] == ["bank", "account", "bank", "counterparty"]
    assert [column.kind for column in result.columns[::5]] == ["time", "number", "flag"]
    assert all(column.is_used and not column.warnings for column in result.columns[:-1])
    assert "too few" in result.positives_message


@pytest.mark.parametrize(("bank_count", "prevalence"), [(5, 0.001), (20, 0.2)])
def test_required_positives_match_calibrated_plan(bank_count, prevalence):
    plan = make_plan(TrainingSettings(), (5, 5))
    required = estimate_required_positives(plan.settings, bank_count, prevalence)
    counts = np.tile([1 / prevalence - 1, 1], (bank_count, 1)) * required.full_learning_rate / bank_count
    lower, almost_full, full = (
        choose_network_hyperparameters(plan, factor * counts).learning_rates.max() for factor in (0.9, 1.05, 10)
    )
    assert lower < almost_full == full
    assert required.minimum == pytest.approx(3 * plan.count_noise * bank_count**0.5)


def test_read_table_parses_fullwidth_digits():
    assert read_column(["\uff11\uff12\uff0e\uff15", "3"]).values[:, 0].tolist() == [12.5, 3]


def test_read_table_parses_serial_dates_in_time_column():
    serials, dates = ["45306.4375", "45325"], ["2024-01-15 10:30", "2024-02-03"]
    assert_array_equal(read_column(serials, types={"x": "time"}).values, read_column(dates).values)
