"""The Spark functions on a local Spark, against their single-machine counterparts."""

import os
import sys

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpxfin
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.prepared import read_training_chunks
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.datasets.table import read_table

pyspark = pytest.importorskip("pyspark.sql")
from dpxfin import spark as dpxfin_spark  # noqa: E402

pytestmark = pytest.mark.slow
OPTIONS = {"seed": 0, "noise_multiplier": 1, "banks": 2}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.local.dir": str(tmp_path_factory.mktemp("spark")),
        "spark.sql.adaptive.enabled": "false",  # it would merge the small partitions into one
        "spark.sql.session.timeZone": "America/New_York",
        "spark.sql.shuffle.partitions": "3",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with pyspark.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as session:
        yield session


def convert_frame(spark, frame):
    """Write times as text, as an export does, and number the rows."""
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(["datetime", "category"]), str))
    return spark.createDataFrame(
        pa.Table.from_pandas(frame.assign(id=np.arange(len(frame))), preserve_index=False)
    ).repartition(2)


def collect_rows(frame, *keys):
    return frame.toArrow().to_pandas().sort_values(["id", *keys], ascending=[True, *(False for _ in keys)])


@pytest.fixture(scope="module", params=["amlworld-transaction", "amlworld-customer", "exports-account"])
def case(request, payments, tmp_path_factory):
    layout, unit = request.param.split("-")
    frame, config = payments, {"rounds": 2, "unit": unit}
    if layout == "exports":
        frame = simulate(3000, seed=0, prevalence=0.2).to_exports(3)
        config |= {"data": EXPORT_ROLES, "partition": "iid"}
    return frame, config, dpxfin.train(frame, out=tmp_path_factory.mktemp("runs") / "run", config=config, **OPTIONS)


def test_scores_and_history_features_equal_those_of_one_machine(spark, case):
    frame, config, run = case
    data, earlier = frame.iloc[2000:], False if config["unit"] == "transaction" else frame.iloc[:2500]
    spark_data, spark_earlier = convert_frame(spark, data), earlier is not False and convert_frame(spark, earlier)
    scored = collect_rows(dpxfin_spark.score(run.release, spark_data, history=spark_earlier))
    assert list(scored) == [*data, "id", "score"]
    assert_allclose(scored["score"], dpxfin.score(run.release, data, history=earlier), rtol=1e-5)
    if earlier is False:
        return
    features = dpxfin_spark.compute_history_features(spark_data, schema_from=run.release, history=spark_earlier)
    actual = collect_rows(features, *["outgoing"] * (config["unit"] == "customer")).filter(like="History")
    table = read_table(data, schema=dpxfin.load(run.release).schema, earlier=earlier)
    assert list(actual) == [column.name for column in list_inputs(table.schema) if "History" in column.name]
    assert_array_equal(actual.fillna(MISSING).to_numpy(np.float32), table.values[:, -actual.shape[1] :])


def test_prepared_input_equals_the_table_and_trains(spark, case, tmp_path):
    frame, config, run = case
    path, schema = tmp_path / "prepared", dpxfin.load(run.release).schema
    dpxfin_spark.prepare_training_input(convert_frame(spark, frame), config=config).write.parquet(str(path))

    def list_rows(tables):
        arrays = [(t.values, t.labels, t.times, t.senders, t.accounts) for t in tables]
        columns = [np.concatenate(parts).tolist() for parts in zip(*arrays, strict=True) if parts[0] is not None]
        return sorted(zip(*columns, strict=True))

    assert list_rows(read_training_chunks(path, schema)) == list_rows([read_table(frame, schema=schema)])
    settings = {key: value for key, value in config.items() if key not in ("unit", "data")}
    prepared_run = dpxfin.train(path, out=tmp_path / "run", config=settings, **OPTIONS)
    assert prepared_run.privacy.unit == config["unit"]
    if config["unit"] != "transaction":  # transactions are split by their position in the file
        assert prepared_run.privacy.model_sha256 == run.privacy.model_sha256


def test_instants_need_a_time_zone_unless_the_session_is_in_utc(spark, payments, finished_run):
    frame = convert_frame(spark, payments[:500])
    frame = frame.withColumn("Timestamp", frame["Timestamp"].cast("timestamp"))
    with pytest.raises(ValueError, match="Set time_zone"):
        dpxfin_spark.score(finished_run.path, frame)
    scored = dpxfin_spark.score(finished_run.path, frame, config={"data": {"time_zone": "America/New_York"}})
    assert_allclose(collect_rows(scored)["score"], dpxfin.score(finished_run.path, payments[:500]), rtol=1e-5)


def test_bad_input_is_rejected_on_the_driver(spark, payments, finished_run, tmp_path):
    frame = convert_frame(spark, payments[:200])
    for data, message in [
        (payments, "must be a Spark DataFrame"),
        (frame.limit(0), "has no rows"),
        (frame.drop("Amount Paid"), "has no column 'Amount Paid'"),
        (frame.withColumnRenamed("id", "Score"), "already has the output column 'score'"),
    ]:
        with pytest.raises(ValueError, match=message):
            dpxfin_spark.score(finished_run.path, data)
    rows = payments[["Payment Format", "Amount Paid", "Is Laundering"]]
    run = dpxfin.train(rows, out=tmp_path / "run", label="Is Laundering", config={"rounds": 1}, **OPTIONS)
    with pytest.raises(ValueError, match="categories that the model has not seen"):
        dpxfin_spark.score(run.path, convert_frame(spark, rows[:200].assign(**{"Payment Format": "other"})))
