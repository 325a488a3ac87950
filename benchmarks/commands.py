"""Every command and its Python call, on small and large inputs, beside a peer where there is one.

    python benchmarks/commands.py [--rows 5000000] [--only train score] [--scale]

Each job runs in its own process. A command's time includes start-up. A Python call's is measured after its imports, by
running it on a small input first, and a peer is timed in both ways too. Studies run in their quick form. `--scale`
instead trains on ten times the rows, with 100 banks, and on 400 columns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

SMALL = 20_000
PANDAS = """
import numpy as np, pandas as pd, torch
KINDS = ["Payment Format", "Payment Currency"]
def features(path):
    rows = pd.read_csv(path, engine="pyarrow", usecols=[*KINDS, "Amount Paid", "Timestamp", "Is Laundering"])
    kinds = pd.get_dummies(rows[KINDS], dtype=np.float32)
    kinds["amount"] = np.log1p(rows["Amount Paid"]).astype(np.float32) / 10
    kinds["hour"] = pd.to_datetime(rows["Timestamp"], format="%Y/%m/%d %H:%M").dt.hour.astype(np.float32) / 24
    return torch.from_numpy(kinds.to_numpy()), torch.tensor(rows["Is Laundering"].to_numpy()).float()
def network(inputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
"""
# The peers do less than we do: no private encoding, ledger, intervals or report.
PEERS = {
    "train": PANDAS
    + """
import sys
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from sklearn.metrics import roc_auc_score
x, y = features(sys.argv[1])
noise = get_noise_multiplier(target_epsilon=1, target_delta=1e-8, sample_rate=0.2, steps=200, accountant="prv")
batch = int(0.2 * 0.14 * y.sum() * (1 + (len(y) / y.sum()) ** (1 / 3)))  # the size that we sample
model = GradSampleModule(network(x.shape[1]))
optimizer = DPOptimizer(torch.optim.SGD(model.parameters(), lr=1), noise_multiplier=noise, max_grad_norm=1,
                        expected_batch_size=batch)
for rows in torch.randint(len(y), (5 * 200, batch)):
    optimizer.zero_grad()
    torch.nn.functional.binary_cross_entropy_with_logits(model(x[rows])[:, 0], y[rows]).backward()
    optimizer.step()
held = len(y) * 3 // 10
roc_auc_score(y[:held], model.eval()(x[:held]).detach())
""",
    "score": PANDAS
    + """
import sys
x, _ = features(sys.argv[1])
pd.DataFrame({"score": network(x.shape[1])(x).sigmoid()[:, 0].detach().numpy()}).to_csv("peer.csv")
""",
    "budget": """
from opacus.accountants.utils import get_noise_multiplier
get_noise_multiplier(target_epsilon=1, target_delta=1e-8, sample_rate=0.2, steps=200, accountant="prv")
""",
}
TABLE = """
import sys, numpy as np, pandas as pd
rng, rows = np.random.default_rng(0), int(sys.argv[1])
table = pd.DataFrame(rng.lognormal(3, 1, (rows, 12)).round(2)).add_prefix("amount ")
for name, kinds in {"channel": 4, "country": 60, "merchant": 5000}.items():
    table[name] = pd.Categorical.from_codes(rng.zipf(1.5, rows) % kinds, [f"{name} {n}" for n in range(kinds)])
minutes = pd.date_range("2024-01-01", periods=100_000, freq="5min").strftime("%d.%m.%Y %H:%M")
table["when"] = rng.choice(minutes, rows)
table["flag"] = np.where(np.log(table["amount 0"]) + rng.normal(size=rows) > 5.5, "yes", "no")
table.to_csv(f"table-{rows}.csv", sep=";", decimal=",", index=False)
"""


@dataclass(frozen=True)
class Job:
    """{rows}, {data} and {out} are filled in. The large input has `row_fraction` of --rows; 0 omits it."""

    command: str
    call: str | None
    row_fraction: float = 1.0
    peer: str = ""


def build_study_job(name):
    arguments, call = (
        ("validate", "validate(") if name == "validate" else (f"reproduce {name}", f"reproduce('{name}', ")
    )
    if name == "r-prototype":  # it takes no table
        return Job(arguments + " --quick --out {out}", call + "quick=True, out='{out}')", 0)
    row_fraction = 0.05 if name == "fedshap" else 0.02  # it needs 150 positives
    return Job(arguments + " {data} --quick --out {out}", call + "'{data}', quick=True, out='{out}')", row_fraction)


JOBS = {
    "simulate": Job("simulate --rows {rows} --out {out}.csv", "simulate({rows}).write('{out}.csv')"),
    "train": Job("train {data} --out {out}", "train('{data}', out='{out}')", peer="pandas + Opacus"),
    "train-accounts": Job("train {data} --unit account --out {out}", "train('{data}', unit='account', out='{out}')"),
    "train-trees": Job("train {data} --model trees --out {out}", "train('{data}', model='trees', out='{out}')"),
    "train-table": Job(
        "train table-{data} --label flag --out {out}", "train('table-{data}', label='flag', out='{out}')", 0.2
    ),
    "score": Job(
        "score run {data} --out {out}.csv", "score_to_file('run', '{data}', out='{out}.csv')", peer="pandas + PyTorch"
    ),
    "monitor": Job(
        "monitor run {data} --max-psi 99 --max-recall-drop 1 --out {out}", "monitor('run', '{data}', out='{out}')"
    ),
    "explain": Job("explain run {data} --out {out}.csv", "explain('run', '{data}', out='{out}.csv')", 0.1),
    "explain-cohort": Job(
        "explain run {data} --cohort --out {out}.csv", "explain_cohort('run', '{data}', out='{out}.csv')", 0.1
    ),
    "deploy": Job("deploy demo --rows {rows} --out {out}", "deploy.demo(rows={rows}, out='{out}')", 0.2),
    **{
        name: build_study_job(name)
        for name in ("validate", "dpxfin", "tableak", "robustness", "r-prototype", "fedshap", "cross-bank")
    },
    "verify": Job("verify run", "verify('run')", 0),
    # The timed call asks for other steps than the warm-up, so that it finds nothing cached.
    "budget": Job(
        "budget --sample-rate 0.2 --steps 200", "budget(sample_rate=0.2, steps=200 + len('{out}'))", 0, "Opacus"
    ),
    "trace": Job("trace DPX-6", "trace('DPX-6')", 0),
    "help": Job("--help", None, 0),
}


def time_process(*arguments):
    """Seconds, peak GB and standard output of one Python process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{arguments} failed: {errors.read().decode()[-2000:]}")
        return seconds, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), output.read()


def time_command(text):
    return time_process("-m", "dpxfin", *text.split())


def time_after_warm_up(warm_up, work):
    code = f"import sys, time\n{warm_up}\nbegan = time.perf_counter()\n{work}\nprint(time.perf_counter() - began)"
    return float(time_process("-W", "ignore", "-c", code)[2].split()[-1])


def prepare_input(job, rows):
    """Write the job's input, unless it is there already."""
    if "table-{data}" in job.command:
        time_process("-c", TABLE, str(rows))
    elif not Path(f"{rows}.csv").exists():
        time_command(f"simulate --rows {rows} --out {rows}.csv" + " --prevalence 0.05" * (rows == SMALL))


def print_row(name, rows):
    job, cells = JOBS[name], [name, f"{rows:,}", "", "", "", "", "", ""]
    prepare_input(job, rows)

    def fill_template(text, rows, use):
        return text.format(rows=rows, data=f"{rows}.csv", out=f"{use}-{name}-{cells[1]}")

    seconds, memory, _ = time_command(fill_template(job.command, rows, "command"))
    cells[2:4] = f"{seconds:.2f}", f"{memory:.2f}"
    if job.call:
        calls = (
            f"import dpxfin; dpxfin.{fill_template(job.call, *use)}" for use in ((SMALL, "warm-up"), (rows, "call"))
        )
        cells[4] = f"{(called := time_after_warm_up(*calls)):.2f}"
    if job.peer:
        small, full = (f"sys.argv[1:] = ['{size}.csv']\n{PEERS[name]}" for size in (SMALL, rows))
        peer_seconds, memory, _ = time_process("-W", "ignore", "-c", f"import sys\n{full}")
        ratios = peer_seconds / seconds, time_after_warm_up(small, full) / called
        cells[5:] = f"{job.peer}: {peer_seconds:.1f} s, {memory:.1f} GB", *(f"{ratio:.1f}" for ratio in ratios)
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_scaling(rows):
    wide = (
        "import numpy as np, pandas as pd; x = np.random.default_rng(0).normal(size=(200_000, 400)).astype('f');"
        "pd.DataFrame(x).add_prefix('c').assign(y=x[:, :10].sum(1) > 4).to_parquet('wide.parquet')"
    )
    time_process("-c", wide)
    prepare_input(JOBS["train"], rows)
    time_command(f"simulate --rows {10 * rows} --out huge.csv")
    for number, arguments in enumerate(
        [f"{rows}.csv", "huge.csv", f"{rows}.csv --banks 100", "wide.parquet --label y"]
    ):
        seconds, memory, summary = time_command(f"train {arguments} --out scale-{number}")
        detection = next(line for line in summary.decode().splitlines() if "AUC" in line).split()[1]
        print(f"train {arguments}: {seconds:.1f} s, {memory:.1f} GB, AUC {detection}", flush=True)


def print_table(names, large):
    prepare_input(JOBS["train"], SMALL)
    time_command(f"train {SMALL}.csv --out run")
    print("| Job | Rows | Command, s | Peak GB | Call, s | Peer | Command, × peer | Call, × peer |")
    print("|---" * 8 + "|")
    for name in names:
        for rows in sorted({SMALL, max(SMALL, round(large * JOBS[name].row_fraction))}):
            print_row(name, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--scale", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if options.scale:
            measure_scaling(options.rows)
        else:
            print_table(options.only, options.rows)


if __name__ == "__main__":
    main()
