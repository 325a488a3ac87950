"""The commands that use a model, each beside a script with pandas and scikit-learn that does the same job.

    python benchmarks/operations.py [--rows 5000000] [--only score evaluate] [--wall]
    python benchmarks/operations.py latency
    python benchmarks/operations.py coverage [--trials 400]

Each job runs in its own process on a simulated CSV file, and its time includes start-up. A peer computes the same
inputs and runs a network of the same size. It validates no cell, and computes no intervals or Shapley values. Speedups
compare CPU time, or with --wall the elapsed time. The exit code is 1 if one is below 2 on the large input.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

SMALL_ROW_COUNT = 20_000
MIN_SPEEDUP = 2
PER_DAY = 100
COMMANDS = {
    "score": "score run/release {data} --id-column Account --out {out}.csv",
    "score-parquet": "score run/release {data} --id-column Account --out {out}.parquet",
    "evaluate": "evaluate run/release {data} --segment PaymentFormat --out {out}",
    "monitor": "monitor run/release {data} --baseline baseline --max-psi 99 --max-recall-drop 1 --out {out}",
    "alerts": f"alerts run/release {{data}} --per-day {PER_DAY} --out {{out}}.csv",
    "export": "export run/release --out {out}.onnx",
}
ACCOUNT = ["From Bank", "Account"]
LABEL = "Is Laundering"
CATEGORIES = ["Payment Format", "Payment Currency", "From Bank"]


def read_peer_inputs(path):
    """Read a file with pandas' faster parser, and compute the nine inputs of the default model."""
    from dpxfin.datasets.amlworld import HEADER, USD_PER_UNIT

    names = [*HEADER[:4], "Account.1", *HEADER[5:]]
    rows = pd.read_csv(path, engine="pyarrow", names=names, skiprows=1)
    rows["Timestamp"] = pd.to_datetime(rows["Timestamp"], format="%Y/%m/%d %H:%M")
    inputs = rows[CATEGORIES].astype("category")
    inputs["amount"] = np.log1p(rows["Amount Paid"] * inputs["Payment Currency"].map(USD_PER_UNIT).astype(float))
    inputs["same bank"] = rows["From Bank"] == rows["To Bank"]
    inputs["same account"] = inputs["same bank"] & (rows["Account"] == rows["Account.1"])
    inputs["currency changes"] = rows["Payment Currency"] != rows["Receiving Currency"]
    inputs["hour"], inputs["weekday"] = rows["Timestamp"].dt.hour, rows["Timestamp"].dt.day_of_week
    return rows, inputs


def fit_peer(path):
    """Store a pipeline with one-hot categories and the default network's 16 hidden units, and its drift baseline."""
    from sklearn.compose import make_column_transformer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    rows, inputs = read_peer_inputs(path)
    encoder = OneHotEncoder(handle_unknown="ignore", max_categories=20, dtype=np.float32)
    transformer = make_column_transformer((encoder, [*CATEGORIES, "weekday"]), remainder=StandardScaler())
    pipeline = make_pipeline(transformer, MLPClassifier((16,), tol=0.01, n_iter_no_change=2, random_state=0))
    inputs["score"] = pipeline.fit(inputs, rows[LABEL]).predict_proba(inputs)[:, 1]
    Path("peer.pickle").write_bytes(pickle.dumps((pipeline, compute_peer_profiles(inputs))))


def compute_peer_profiles(inputs, baseline=None):
    """Return each column's bin edges, which come from `baseline` if it is given, and its fraction of rows per bin."""
    profiles = {}
    for name, column in inputs.items():
        if column.dtype.kind == "f":
            edges = baseline[name][0] if baseline else np.unique(column.quantile(np.arange(1, 10) / 10))
            profiles[name] = edges, pd.Series(np.bincount(edges.searchsorted(column.to_numpy())) / len(column))
        else:
            profiles[name] = None, column.value_counts(normalize=True)
    return profiles


def measure_peer_rows(rows):
    """Compute AUC, AUPRC, the precision-recall curve, the metrics at three alert budgets, and the calibration."""
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import precision_recall_curve, roc_auc_score

    labels, scores = rows[LABEL].to_numpy(), rows["score"].to_numpy()
    if labels.min() == labels.max():
        return {}
    precision, recall, thresholds = precision_recall_curve(labels, scores)
    budgets = thresholds.searchsorted(np.quantile(scores, [0.999, 0.99, 0.95]))
    return {
        "auc": roc_auc_score(labels, scores),
        "auprc": -np.diff(recall) @ precision[:-1],
        "budgets": [precision[budgets].tolist(), recall[budgets].tolist()],
        "calibration": np.array(calibration_curve(labels, scores, n_bins=10, strategy="quantile")).tolist(),
        "curve": np.array([recall, precision])[:, :: 1 + len(recall) // 200].tolist(),
    }


def run_peer(job, path, out):
    """Do the work of `COMMANDS[job]` on the file `path`."""
    pipeline, baseline = pickle.loads(Path("peer.pickle").read_bytes())
    rows, inputs = read_peer_inputs(path)
    rows["score"] = pipeline.predict_proba(inputs)[:, 1]
    if job == "score":
        rows[["score", "Account"]].to_csv(f"{out}.csv", index_label="row")
    elif job == "score-parquet":
        rows[["score", "Account"]].to_parquet(f"{out}.parquet", index=True)
    elif job == "alerts":
        groups = rows.groupby([rows["Timestamp"].dt.floor("D").rename("day"), *ACCOUNT], sort=False)
        rows["alert"] = groups.ngroup()
        top_rows = rows.loc[groups["score"].idxmax()].sort_values("score", ascending=False)
        alerts = top_rows.groupby(top_rows["Timestamp"].dt.floor("D")).head(PER_DAY).set_index("alert")
        members = rows[rows["alert"].isin(alerts.index)].groupby("alert").groups
        alerts.assign(rows=[" ".join(map(str, members[key])) for key in alerts.index]).to_csv(f"{out}.csv")
    elif job == "monitor":
        results = {"recall": rows[LABEL][rows["score"] >= rows["score"].quantile(0.99)].sum() / rows[LABEL].sum()}
        for name, (_, fractions) in compute_peer_profiles(inputs.assign(score=rows["score"]), baseline).items():
            now, before = (side + 1e-6 for side in fractions.align(baseline[name][1], fill_value=0))
            results[name] = ((now - before) * np.log(now / before)).sum()
        write_peer_report(out, results, lambda axes: axes.barh(list(results), list(results.values())))
    else:
        results = {"rows": measure_peer_rows(rows)}
        results["accounts"] = measure_peer_rows(rows.groupby(ACCOUNT, sort=False)[[LABEL, "score"]].max())
        for keys in (rows["Timestamp"].dt.floor("D"), inputs["Payment Format"]):
            results |= {str(key): measure_peer_rows(group) for key, group in rows[[LABEL, "score"]].groupby(keys)}
        Path(f"{out}.pickle").write_bytes(pickle.dumps(compute_peer_profiles(inputs.assign(score=rows["score"]))))
        write_peer_report(out, results, lambda axes: axes.plot(*results["rows"]["curve"]))


def write_peer_report(out, results, draw_chart):
    from matplotlib.figure import Figure

    figure = Figure()
    draw_chart(figure.add_subplot())
    figure.savefig(f"{out}.svg")
    pd.Series(results).to_json(f"{out}.json")


def measure_process(*arguments):
    """Return the CPU seconds, the elapsed seconds and the peak GB of one Python process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed_seconds = time.perf_counter() - start
        output.seek(0)
        if status:
            sys.exit(f"{arguments} failed: {output.read().decode()[-2000:]}")
    peak_gigabytes = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return usage.ru_utime + usage.ru_stime, elapsed_seconds, peak_gigabytes


def measure_command(text):
    return measure_process("-m", "dpxfin", *text.split())


def print_commands(jobs, large_row_count, *, use_wall_time):
    """Print the table, and return whether every speedup on the large input meets the target."""
    measure_command(f"simulate --rows {SMALL_ROW_COUNT} --prevalence 0.05 --seed 0 --out {SMALL_ROW_COUNT}.csv")
    measure_command(f"simulate --rows {large_row_count} --seed 1 --overwrite --out {large_row_count}.csv")
    measure_command(f"train {SMALL_ROW_COUNT}.csv --out run")
    measure_command(f"evaluate run/release {SMALL_ROW_COUNT}.csv --out baseline")
    measure_process(__file__, "fit-peer", f"{SMALL_ROW_COUNT}.csv")  # a child's peak memory starts at its parent's
    clock, is_target_met = int(use_wall_time), True
    print(f"| Command | Rows | {('CPU', 'Elapsed')[clock]} seconds | Peak GB | Peer's seconds | Peer's GB | Speedup |")
    print("|---" * 7 + "|")
    for job in jobs:
        for row_count in sorted({SMALL_ROW_COUNT, large_row_count}) if job != "export" else [0]:
            data, out = f"{row_count}.csv", f"{job}-{row_count}"
            actual = measure_command(COMMANDS[job].format(data=data, out=out))
            cells = [job, f"{row_count:,}" if row_count else "", f"{actual[clock]:.1f}", f"{actual[2]:.2f}", "", "", ""]
            if row_count:
                peer = measure_process(__file__, "peer", job, data, f"peer-{out}")
                speedup = peer[clock] / actual[clock]
                cells[4:] = f"{peer[clock]:.1f}", f"{peer[2]:.2f}", f"{speedup:.1f}"
                is_target_met &= row_count < large_row_count or speedup >= MIN_SPEEDUP
            print(f"| {' | '.join(cells)} |", flush=True)
    return is_target_met


def print_latency(call_count):
    """Time `predict_proba` on one-row DataFrames. The models take turns, so that a busy machine affects all alike."""
    import dpxfin

    rows = dpxfin.simulate(SMALL_ROW_COUNT, seed=0, prevalence=0.05).to_frame()
    rows.to_csv("rows.csv", index=False)
    fit_peer("rows.csv")
    pipeline, inputs = pickle.loads(Path("peer.pickle").read_bytes())[0], read_peer_inputs("rows.csv")[1]
    calls = {"scikit-learn's pipeline, on computed inputs": (inputs, pipeline.predict_proba)}

    def add_call(name, path, history=None):
        model = dpxfin.load_model(path)
        calls[name] = rows, lambda frame: model.predict_proba(frame, history)

    add_call("MLP", dpxfin.train(rows, out="mlp").path)
    add_call("Trees", dpxfin.train(rows, out="trees", model="trees").path)
    for unit in ("account", "customer"):
        add_call(f"MLP for the {unit} unit, without history", dpxfin.train(rows, out=unit, unit=unit).path, False)
        add_call(f"MLP for the {unit} unit, with 100 earlier rows", unit, rows[:100])
    add_call("Personalized MLP", dpxfin.personalize_model("mlp", rows, out="personalized").path)
    milliseconds = {name: [] for name in calls}
    for first_row in range(0, call_count, 25):
        for name, (frame, predict) in calls.items():
            for row in range(first_row, first_row + 25):
                request, start = frame.iloc[[row]], time.process_time()
                predict(request)
                milliseconds[name].append(1000 * (time.process_time() - start))
    print("| Model | Median CPU ms | 95th percentile |\n|---|---|---|")
    for name, values in milliseconds.items():
        print(f"| {name} | {np.median(values):.2f} | {np.quantile(values, 0.95):.2f} |")


def generate_customers(rng, customer_count, prevalence):
    """Return scores, labels and customer hashes. A customer's rows share their label and part of their score."""
    sizes, is_positive = rng.geometric(0.2, customer_count), rng.random(customer_count) < prevalence
    margins = (2 * is_positive + rng.normal(-4, 0.7, customer_count)).repeat(sizes) + rng.normal(0, 0.7, sizes.sum())
    units = rng.integers(2**64, size=customer_count, dtype=np.uint64)
    return 1 / (1 + np.exp(-margins)), is_positive.repeat(sizes), units.repeat(sizes)


def print_coverage(trial_count):
    """Count how often the 95% intervals of a whole table and of a group cover the value on a million customers."""
    from dpxfin.validation.evaluation.histograms import GROUP_RESOLUTION, TABLE_RESOLUTION, ScoreHistogram

    def list_estimates(customer_count, resolution):
        scores, labels, units = generate_customers(rng, customer_count, 0.01)
        histogram = ScoreHistogram(scores[labels], units[labels], [0.15], resolution)
        histogram.add_negatives(scores[~labels], units[~labels])
        result = histogram.measure_performance()
        threshold, detection = result.thresholds[0], result.detection
        return [detection.auprc, detection.at(0.01).recall, threshold.precision, threshold.recall, result.prevalence]

    rng = np.random.default_rng(0)
    expected = [estimate.value for estimate in list_estimates(1_000_000, GROUP_RESOLUTION)]
    print(
        "| Rows | Positive customers | AUPRC | Recall at 1% | Threshold's precision | Threshold's recall | Prevalence |"
    )
    print("|---" * 7 + "|")
    for name, resolution in (("A table", TABLE_RESOLUTION), ("A period or segment", GROUP_RESOLUTION)):
        for customer_count in (2_000, 20_000):
            trials = (list_estimates(customer_count, resolution) for _ in range(trial_count))
            covered = [
                [estimate.covers(value) for estimate, value in zip(trial, expected, strict=True)] for trial in trials
            ]
            percentages = " | ".join(f"{100 * fraction:.1f}" for fraction in np.mean(covered, axis=0))
            print(f"| {name} | {customer_count // 100} | {percentages} |", flush=True)


def main():
    if sys.argv[1:2] in (["peer"], ["fit-peer"]):
        return (run_peer if sys.argv[1] == "peer" else fit_peer)(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["commands", "latency", "coverage"], default="commands")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--wall", action="store_true")
    parser.add_argument("--trials", type=int, default=400)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["XDG_STATE_HOME"] = directory  # keeps these runs out of the user's default ledger
        if options.part == "commands":
            return int(not print_commands(options.only, options.rows, use_wall_time=options.wall))
        return (print_latency if options.part == "latency" else print_coverage)(options.trials)


if __name__ == "__main__":
    sys.exit(main())
