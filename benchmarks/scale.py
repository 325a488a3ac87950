"""Peak memory and time on large tables, `train` beside `pandas.read_csv`, and the throughput of Spark.

    python benchmarks/scale.py memory [--rows 4000000] [--jobs train train-account evaluate]
    python benchmarks/scale.py speed [--rows 5000000] [--repeats 3] [--baseline PYTHON]
    python benchmarks/scale.py spark [--rows 1000000]

`memory` runs each job on --rows and on ten times as many rows, of a generated Parquet table with six columns and one
account for every 20 rows. `speed` alternates `train` with its peer; --baseline is the interpreter of another
installation of dpxfin, which is timed too. Each job is its own process, so its time includes start-up.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

CHANNELS = pa.array(["ACH", "card", "cash", "cheque", "wire"])
ROLES = {"label": "label", "account": "account", "counterparty": "counterparty", "time": "time", "amount": "amount"}
MEMORY_JOBS = {
    "train": "train {data} --config roles.toml --out {out}",
    "train-trees": "train {data} --config roles.toml --model trees --out {out}",
    "train-account": "train {data} --config roles.toml --unit account --out {out}",
    "train-customer": "train {data} --config roles.toml --unit customer --out {out}",
    "evaluate": "evaluate history-model {data} --no-history --out {out}",
}
READ_CSV = "import sys, pandas; pandas.read_csv(sys.argv[1], engine=sys.argv[2])"


def write_payments(path, row_count):
    """Write a month of payments, of which about 0.1% are positive, one million rows at a time."""
    rng, account_count, writer = np.random.default_rng(0), row_count // 20, None
    for start in range(0, row_count, 1_000_000):
        size = min(1_000_000, row_count - start)
        accounts, log_amounts, channels = (
            rng.integers(account_count, size=size),
            rng.normal(6, 2, size),
            rng.integers(5, size=size),
        )
        table = pa.table(
            {
                "account": 1 + accounts,
                "counterparty": 1 + (7 * accounts + rng.integers(8, size=size)) % account_count,
                "time": (1_700_000_000 + np.arange(start, start + size) * 2_592_000 // row_count).astype("M8[s]"),
                "amount": np.exp(log_amounts).round(2),
                "channel": CHANNELS.take(channels),
                "label": (log_amounts + 2 * (channels == 0) + rng.normal(size=size) > 13.8).astype(np.int8),
            }
        )
        writer = writer or pyarrow.parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def measure_process(*arguments, python=sys.executable):
    """Return the wall seconds, CPU seconds and peak GB of one process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([python, *arguments], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        if status:
            sys.exit(f"{arguments} failed: {output.read().decode()[-2000:]}")
    peak_gb = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_gb


def measure_command(text, python=sys.executable):
    return measure_process("-m", "dpxfin", *text.split(), python=python)


def print_row(name, row_count, measurement):
    print(
        f"| {name} | {row_count:,} | {measurement[0]:.1f} | {measurement[1]:.1f} | {measurement[2]:.2f} |", flush=True
    )


def measure_memory(options):
    Path("roles.toml").write_text("[data]\n" + "".join(f'{role} = "{name}"\n' for role, name in ROLES.items()))
    write_payments("small.parquet", 100_000)
    measure_command("train small.parquet --config roles.toml --unit account --out history-model")  # also compiles
    row_counts = options.rows, 10 * options.rows
    for row_count in row_counts:
        write_payments(f"{row_count}.parquet", row_count)
    for name in options.jobs:
        for row_count in row_counts:
            command = MEMORY_JOBS[name].format(data=f"{row_count}.parquet", out=f"{name}-{row_count}")
            print_row(name, row_count, measure_command(command))


def measure_speed(options):
    wide_row_count = max(2000, options.rows // 25)
    values = np.random.default_rng(0).standard_normal((400, wide_row_count), np.float32)
    columns = {f"c{index}": column for index, column in enumerate(values)}
    pyarrow.parquet.write_table(pa.table({**columns, "y": values[:10].sum(axis=0) > 4}), "wide.parquet")
    del values, columns
    measure_command("simulate --rows 20000 --prevalence 0.05 --seed 0 --out small.csv")
    measure_command(f"simulate --rows {options.rows} --seed 0 --out large.csv")
    pythons = {"train": sys.executable} | ({"train, baseline": options.baseline} if options.baseline else {})
    for index, python in enumerate(pythons.values()):
        measure_command(f"train small.csv --out compile-{index}", python)
    inputs = {"small.csv": 20_000, "large.csv": options.rows, "wide.parquet --label y": wide_row_count}
    for data, row_count in inputs.items():
        results = {}
        for _ in range(options.repeats):
            for name, python in pythons.items():
                with tempfile.TemporaryDirectory(dir=".") as directory:
                    results.setdefault(name, []).append(measure_command(f"train {data} --out {directory}/run", python))
            for engine in ("c", "pyarrow") if data == "large.csv" else ():
                results.setdefault(f"read_csv, {engine}", []).append(measure_process("-c", READ_CSV, data, engine))
        for name, measurements in results.items():
            print_row(f"{name}: {data.split()[0]}", row_count, np.median(measurements, axis=0))


def measure_spark(options):
    """Time one local core, after a small job has started the JVM and the Python workers."""
    from pyspark.sql import SparkSession

    from dpxfin import spark as dpxfin_spark

    def get_cpu_seconds():
        """Sum the CPU time of this process and its live descendants, on Linux."""
        pids, ticks = [str(os.getpid())], 0
        while pids:
            process = Path("/proc", pids.pop())
            ticks += sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:15]))
            pids += [pid for path in process.glob("task/*/children") for pid in path.read_text().split()]
        return ticks / os.sysconf("SC_CLK_TCK")

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "4"}
    settings["spark.ui.showConsoleProgress"] = "false"
    session = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    for row_count in (20_000, options.rows):
        write_payments(f"{row_count}.parquet", row_count)
        start, start_cpu, out = time.perf_counter(), get_cpu_seconds(), Path(f"prepared-{row_count}").resolve()
        frame = session.read.parquet(str(Path(f"{row_count}.parquet").resolve()))
        dpxfin_spark.prepare_training_input(frame, unit="customer", config={"data": ROLES}).write.parquet(str(out))
    seconds, cpu_seconds = time.perf_counter() - start, get_cpu_seconds() - start_cpu
    print(f"| prepare_training_input | {options.rows:,} | {seconds:.1f} | {cpu_seconds:.1f} | |", flush=True)
    session.stop()
    print_row("train on prepared input", options.rows, measure_command(f"train {out} --out run"))
    print(f"Prepared input: {sum(path.stat().st_size for path in out.iterdir()) / options.rows:.0f} bytes a row")


def main():
    benchmarks = {"memory": (measure_memory, 4e6), "speed": (measure_speed, 5e6), "spark": (measure_spark, 1e6)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--jobs", nargs="+", choices=MEMORY_JOBS, default=["train", "train-account", "evaluate"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline", type=os.path.abspath, metavar="PYTHON")
    options = parser.parse_args()
    measure, default_row_count = benchmarks[options.benchmark]
    options.rows = options.rows or int(default_row_count)
    print("| Job | Rows | Wall seconds | CPU seconds | Peak GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["XDG_STATE_HOME"] = directory  # keeps these runs out of the user's running totals
        measure(options)


if __name__ == "__main__":
    main()
