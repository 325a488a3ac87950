"""What do banks gain by sharing the noise, and what does it cost? All runs are at ε = 1 and δ = 1e-8.

    python benchmarks/shared_noise.py [CASE ...] [--ieee FILE] [--plot FILE.png]

The cases:
  curator    30 banks, with all of the noise each and with min_honest_banks = 25, beside one curator with all rows.
  scaling    A growing number of banks of a fixed size, in both modes, beside one bank alone without privacy.
  poisoning  One of ten banks multiplies its update or its share of each gradient sum by a factor.
  protocol   The traffic and CPU time of one secure sum, and from them an estimate for a whole run.

The simulator is trained on days 1-6 and tested on days 9-10. IEEE-CIS is tested on its last 20% by time.
"""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.readers.times import parse_split_date
from dpxfin.datasets.schema import AMLWORLD_LABEL, Schema
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.protocol import (
    Envelope,
    Receipt,
    SignedResponse,
    decode_request,
    encode_request,
    encode_response,
)
from dpxfin.deployment.secure_sums import SumAttempt
from dpxfin.deployment.sum_context import create_sum_context
from dpxfin.deployment.sum_participant import SumParticipant
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.plan import create_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.models.personalization.boosting import BoostedTrees
from dpxfin.releases.signing import encode_public_key
from dpxfin.validation.statistics import auprc

CASES = ("curator", "scaling", "poisoning", "protocol")
BANK_COUNTS = (1, 3, 6, 12, 30)
HONEST_FRACTION = 5 / 6
FEATURE_COUNT = 95  # of the default network on an AMLworld file
ROUND_TRIP_SECONDS, BYTES_PER_SECOND = 0.05, 125e6  # the assumed network; the bandwidth is the coordinator's


def read_tables(options):
    """Yield the name, the training rows and the test rows of each data set."""
    if options.rows:
        table = read_table(create_simulated_source(options.rows, seed=options.seed))
        training_end, test_start, test_end = (parse_split_date(f"2022-09-{day:02}") for day in (7, 9, 11))
        masks = table.times < training_end, (table.times >= test_start) & (table.times < test_end)
        yield "Simulator", *(table.select(np.flatnonzero(mask)) for mask in masks)
    if options.ieee:
        frame = pd.read_parquet(options.ieee).sort_values("TransactionDT", kind="stable")
        table = read_table(frame, DataSettings(label="isFraud", ignore=("TransactionID", "TransactionDT")))
        yield "IEEE-CIS", *(table.select(rows) for rows in np.split(np.arange(len(table)), [int(0.8 * len(table))]))


def partition_rows(table, bank_count):
    order = np.random.default_rng(0).permutation(len(table))
    return {f"bank-{index}": table.select(np.sort(order[index::bank_count])) for index in range(bank_count)}


def measure_runs(banks, test, options, min_honest_banks=1, intercept=None):
    """Return the AUPRC of each run, and the mean CPU seconds of a training."""
    results, seconds = [], 0.0
    for seed in range(options.seed, options.seed + options.runs):
        settings = TrainingSettings(seed=seed, model=options.model, min_honest_banks=min_honest_banks)
        start_time = time.process_time()
        detector = train_federation(banks, settings, intercept=intercept).detector
        seconds += time.process_time() - start_time
        results.append(auprc(np.nan_to_num(detector.compute_margins(test.values)), test.labels))
    return np.array(results), seconds / options.runs


def format_runs(results):
    return f"{results.mean():.3f} ({results.min():.3f}-{results.max():.3f})"


def measure_curator(name, training, test, options):
    curator, _ = measure_runs(partition_rows(training, 1), test, options)
    banks = partition_rows(training, 30)
    (default, default_seconds), (shared, shared_seconds) = (measure_runs(banks, test, options, h) for h in (1, 25))
    print("\n| Data | Curator | 30 banks | 30 banks, H = 25 | Over the curator | CPU time over the default |")
    cells = " | ".join(map(format_runs, (curator, default, shared)))
    print(f"| {name} | {cells} | {shared.mean() / curator.mean():.3f} | {shared_seconds / default_seconds:.2f} |")


def measure_scaling(name, training, test, options):
    """Return the mean AUPRC at each of `BANK_COUNTS`, by the label of its curve."""
    all_banks = list(partition_rows(training, BANK_COUNTS[-1]).items())
    own_trees = (BoostedTrees.fit(bank.values, bank.labels, np.arange(len(bank))) for _, bank in all_banks[:3])
    alone = np.mean([auprc(trees.compute_margins(test.values), test.labels) for trees in own_trees])
    print(f"\n| {name}, banks of {len(all_banks[0][1]):,} rows | H = 1 | H = 5/6 of the banks | Alone |")
    curves = {"Each bank adds all noise": [], "Shared noise": [], "One bank alone, not private": []}
    for count in BANK_COUNTS:
        banks, honest_count = dict(all_banks[:count]), max(1, int(HONEST_FRACTION * count))
        results = {h: measure_runs(banks, test, options, h)[0] for h in {1, honest_count}}
        print(f"| {count} | {format_runs(results[1])} | {format_runs(results[honest_count])} | {alone:.3f} |")
        for curve, value in zip(curves.values(), (results[1].mean(), results[honest_count].mean(), alone), strict=True):
            curve.append(value)
    return curves


def plot_scaling(curves_by_data, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(curves_by_data), 3.4), layout="constrained")
    for axes, (name, curves) in zip(
        figure.subplots(1, len(curves_by_data), squeeze=False)[0], curves_by_data.items(), strict=True
    ):
        for (label, values), style in zip(curves.items(), ("o-", "s-", "k--"), strict=True):
            axes.plot(BANK_COUNTS, values, style, label=label)
        axes.set(title=name, xlabel="Banks", ylabel="AUPRC", ylim=(0, None), xticks=BANK_COUNTS)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def poison_first_bank(factor):
    """Return an `intercept` under which the first bank multiplies what it sends in a round by `factor`."""

    def replace_methods(local_banks):
        bank = local_banks.banks[0]
        respond, compute_share = bank.respond, bank.compute_share
        bank.compute_share = lambda request: (
            compute_share(request) * (factor if isinstance(request, TrainRequest) else 1)
        )
        bank.respond = lambda request: (
            request.parameters + factor * (respond(request) - request.parameters)
            if isinstance(request, TrainRequest)
            else respond(request)
        )
        return local_banks

    return replace_methods


def measure_poisoning(name, training, test, options):
    banks = partition_rows(training, 10)
    print(f"\n| {name}, factor of one bank in ten | H = 1 | H = 8 |")
    for factor in (1, -1, -10, -1000):
        cells = (format_runs(measure_runs(banks, test, options, h, poison_first_bank(factor))[0]) for h in (1, 8))
        print(f"| {factor} | {' | '.join(cells)} |")


def measure_protocol(bank_count):
    """Run one gradient sum through the real wire format, with zeros in place of the gradients."""
    keys = {f"bank-{index}": Ed25519PrivateKey.generate() for index in range(bank_count)}
    public_keys = {name: encode_public_key(key) for name, key in keys.items()}
    settings, schema = (
        TrainingSettings(min_honest_banks=int(0.8 * bank_count)),
        Schema(layout="amlworld", label=AMLWORLD_LABEL),
    )
    config = ConsortiumConfig(
        host="localhost", port=1, banks=tuple(keys), quorum=int(0.9 * bank_count), settings=settings, table=schema
    )
    plan, size = create_plan(schema, settings), config.count_parameters(FEATURE_COUNT)
    encoding = Encoding(np.zeros(FEATURE_COUNT, np.int64), np.ones((5, FEATURE_COUNT), np.float32))
    request = TrainRequest(0, np.zeros(size), encoding, 1.0, (0.1, 0.1), 1.0, 1.0)
    envelope = Envelope(run="0" * 16, agreement=config.digest, settings=settings.model_dump(mode="json"))
    peer_keys = SimpleNamespace(load_keys=lambda _: public_keys)
    callbacks = {"validate_request": lambda *_: None, "compute_share": lambda *_: np.zeros(size)}
    banks = {name: SumParticipant(name, key, config, plan, peer_keys, **callbacks) for name, key in keys.items()}
    costs = SimpleNamespace(byte_count=0, bank_seconds=0.0, exchange_count=0)

    def send_requests(requests):
        costs.exchange_count += 1
        responses = {}
        for name, stage_request in requests.items():
            content, start_time = encode_request(envelope, stage_request), time.process_time()
            messages = banks[name].run_stage(envelope.run, decode_request(content)[1])
            responses[name] = encode_response(SignedResponse(Receipt(bank=name, signature=""), messages=messages))
            costs.bank_seconds += time.process_time() - start_time
            costs.byte_count += len(content) + len(responses[name])
        return responses

    attempt = SumAttempt(
        create_sum_context(config, plan, public_keys, envelope.run, request), request.step, send_requests
    )
    start_time = time.process_time()
    attempt.compute_total(dict.fromkeys(keys, request), dict.fromkeys(keys, 1.0), size)
    coordinator_seconds, bank_seconds = (
        time.process_time() - start_time - costs.bank_seconds,
        costs.bank_seconds / bank_count,
    )
    sum_count = settings.rounds * settings.local_steps + len(plan.histogram_counts) + 2
    network_seconds = costs.exchange_count * ROUND_TRIP_SECONDS + costs.byte_count / BYTES_PER_SECOND
    print(f"\n| {bank_count} banks | kB for each bank | Bank CPU s | Coordinator CPU s | Network s, estimated |")
    for label, count in (("One sum", 1), (f"A run of {sum_count} sums", sum_count)):
        cells = costs.byte_count / bank_count / 1e3, bank_seconds, coordinator_seconds, network_seconds
        print(f"| {label} | {' | '.join(f'{count * cell:,.3f}' for cell in cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE")
    parser.add_argument("--rows", type=int, default=5_000_000, help="simulated rows, or 0 for none")
    parser.add_argument("--ieee", type=Path, help="a Parquet copy of IEEE-CIS")
    parser.add_argument("--model", default="mlp", choices=("mlp", "logistic", "trees"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--protocol-banks", type=int, default=100)
    parser.add_argument("--plot", type=Path, help="where to draw the case scaling")
    options = parser.parse_args()
    cases, curves_by_data = set(options.cases or CASES), {}
    for data in read_tables(options) if cases - {"protocol"} else ():
        if "curator" in cases:
            measure_curator(*data, options)
        if "scaling" in cases:
            curves_by_data[data[0]] = measure_scaling(*data, options)
        if "poisoning" in cases:
            measure_poisoning(*data, options)
    if curves_by_data and options.plot:
        plot_scaling(curves_by_data, options.plot)
    if "protocol" in cases:
        measure_protocol(options.protocol_banks)


if __name__ == "__main__":
    main()
