"""The paper's protocol as printed, run on the production kernel and round loop. It has no privacy guarantee."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import numpy as np

from dpxfin import accounting, reference
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.messages import StatisticsRequest, TrainRequest
from dpxfin.federation.plan import Plan, make_plan
from dpxfin.federation.server import run_rounds
from dpxfin.federation.settings import TrainingSettings
from dpxfin.mechanisms import NoiseSource, keyed_generator
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.devices import count_threads, select_training_device
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings, train_locally
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector
from dpxfin.validation.studies.dpxfin_paper.preprocessing import FEATURES, BankSplit, PreparedTable
from dpxfin.validation.studies.dpxfin_paper.settings import NOISE_MULTIPLIER, ClassWeightedMetrics, PaperMethod

_SCORING_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class PrintedHyperparameters:
    """The hyperparameters that the paper does not state, as this study chooses them (REP-5).

    Attributes:
        batch_size: Upper bound on a bank's expected batch size.
        learning_rate: Adam's learning rate.
        rounds: Number of rounds, each of one local epoch.
        hidden: Widths of the hidden layers.
        clip_norm: L2 bound on each row's gradient.
    """

    batch_size: int
    learning_rate: float
    rounds: int
    hidden: tuple[int, ...] = (32, 16)
    clip_norm: float = 1.0

    @property
    def network(self) -> Network:
        """The network over the paper's features."""
        return Network(len(FEATURES), self.hidden)

    def count_steps(self, row_count: int) -> int:
        """Return the number of steps in one epoch over `row_count` rows."""
        return math.ceil(row_count / self.batch_size)

    def build_plan(self, method: PaperMethod) -> Plan:
        """Return the plan of `method` at the paper's noise multiplier."""
        settings = TrainingSettings(
            method=method,
            noise_multiplier=None if method == "fedavg" else NOISE_MULTIPLIER,
            rounds=self.rounds,
            clip_norm=self.clip_norm,
            optimizer="adam",
        )
        return make_plan(settings, [1])  # A plan requires a histogram query, although this protocol sends none.


@implements("REP-5")
def choose_hyperparameters(row_count: int, rounds: int) -> PrintedHyperparameters:
    """Choose the batch size and the learning rate from the size of the table.

    A small table gets smaller batches and a higher learning rate, because it would otherwise take too few steps.

    Args:
        row_count: Number of rows after oversampling.
        rounds: Number of rounds.

    Returns:
        The hyperparameters.

    >>> choose_hyperparameters(7_500_000, rounds=10).batch_size
    1024
    """
    batch_size = min(1024, max(64, row_count // 1000))
    return PrintedHyperparameters(batch_size, 0.16 / math.sqrt(batch_size), rounds)


@dataclass(frozen=True)
class ConfusionMatrix:
    """The counts of true positives `tp`, true negatives `tn`, false positives `fp` and false negatives `fn`."""

    tp: int
    tn: int
    fp: int
    fn: int

    @property
    def row_count(self) -> int:
        """Number of classified rows."""
        return sum(astuple(self))

    @property
    def accuracy(self) -> float:
        """Fraction of rows that are classified correctly."""
        return reference.compute_accuracy(tp=self.tp, tn=self.tn, fp=self.fp, fn=self.fn)

    @implements("REP-6")
    def compute_weighted_metrics(self) -> ClassWeightedMetrics:
        """Return the accuracy, and each class's F1, precision and recall averaged by the class's row count."""
        class_metrics = []
        for tp, fp, fn in (self.tp, self.fp, self.fn), (self.tn, self.fn, self.fp):
            precision, recall = reference.compute_precision(tp=tp, fp=fp), reference.compute_recall(tp=tp, fn=fn)
            class_metrics.append((reference.compute_f1_score(precision=precision, recall=recall), precision, recall))
        averages = np.average(class_metrics, axis=0, weights=(self.tp + self.fn, self.tn + self.fp))
        return ClassWeightedMetrics(self.accuracy, *averages.tolist())

    def compute_minority_f1(self, prevalence: float) -> float:
        """Return the laundering class's F1 at `prevalence`, for these true and false positive rates."""
        recall, false_positive_rate = (
            reference.compute_recall(tp=self.tp, fn=self.fn),
            reference.compute_recall(tp=self.fp, fn=self.tn),
        )
        precision = reference.compute_precision_at_prevalence(
            prevalence, true_positive_rate=recall, false_positive_rate=false_positive_rate
        )
        return reference.compute_f1_score(precision=precision, recall=recall)


@dataclass(frozen=True)
class PrintedRun:
    """The result of one run of the printed protocol.

    Attributes:
        curve: Each round's accuracy on the banks' local test rows.
        held_out: The best round's confusion matrix on the held-out rows.
        class_counts: Each bank's numbers of negative and positive training rows.
    """

    curve: tuple[float, ...]
    held_out: ConfusionMatrix
    class_counts: tuple[tuple[int, int], ...]


class EpochTransport:
    """A transport whose banks each train one epoch per round, so that a larger bank takes more steps.

    A request's sample rates and expected batch size are totals for the epoch, and are divided by its step count.

    Args:
        bank_rows: Each bank's training rows, by bank name.
        hyperparameters: The network and the batch size.
        plan: The clip norm and the noise multiplier.
        key: The key of the sampling and noise streams.
        device: The training device.
    """

    def __init__(
        self,
        bank_rows: Mapping[str, TrainingRows],
        hyperparameters: PrintedHyperparameters,
        plan: Plan,
        key: bytes,
        device: str,
    ) -> None:
        self.names: Sequence[str] = list(bank_rows)
        self._bank_rows, self._hyperparameters, self._plan, self._key = bank_rows, hyperparameters, plan, key
        self._execution = Execution(select_training_device(device))

    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Reject `request` with a ValueError, because the protocol computes its statistics without noise."""
        raise ValueError(f"the printed protocol has no private histogram query, got a {type(request).__name__}")

    @implements("REP-5")
    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Train one epoch at each bank that `requests` names, and return the responses by bank name."""
        with ThreadPoolExecutor(count_threads()) as pool:
            return dict(zip(requests, pool.map(self._train_epoch, requests, requests.values()), strict=True))

    def _train_epoch(self, bank_name: str, request: TrainRequest) -> Vector:
        rows, network = self._bank_rows[bank_name], self._hyperparameters.network
        step_count = self._hyperparameters.count_steps(len(rows.labels))
        settings = SgdSettings(
            step_count=step_count,
            sample_rates=(request.sample_rates[0] / step_count, request.sample_rates[1] / step_count),
            expected_batch_size=request.expected_batch_size / step_count,
            learning_rate=request.learning_rate,
            clip_norm=self._plan.settings.clip_norm if self._plan.settings.noisy else math.inf,
            noise_multiplier=self._plan.compute_noise_multiplier(request.noise_factor),
            optimizer="adam",
        )
        stream = NoiseSource(self._key).open_stream(bank_name, request.round)
        return train_locally(network, rows, request.parameters, settings, stream, self._execution)


@implements("REP-5", "REP-6")
def train_as_printed(
    prepared: PreparedTable,
    splits: Mapping[str, BankSplit],
    method: PaperMethod,
    hyperparameters: PrintedHyperparameters,
    key: bytes,
    device: str,
) -> PrintedRun:
    """Train one cell of Table 4, and evaluate the round with the highest local test accuracy.

    Args:
        prepared: The preprocessed table.
        splits: Each bank's row indices, by bank name.
        method: The training method.
        hyperparameters: The values that the paper does not state.
        key: Runs with the same key share their initial parameters, batches and standard noise, so they are paired.
        device: The training device.

    Returns:
        The run's accuracy curve, held-out confusion matrix and class counts.
    """
    plan, network = hyperparameters.build_plan(method), hyperparameters.network

    def select_rows(indices: Indices) -> TrainingRows:
        selected = prepared.table.select(indices)
        return TrainingRows(selected.values, selected.labels)

    training_rows = {name: select_rows(split.training) for name, split in splits.items()}
    bank_sizes = np.array([len(rows.labels) for rows in training_rows.values()], dtype=np.float64)
    schedule = Hyperparameters((1.0, 1.0), bank_sizes, np.full(hyperparameters.rounds, hyperparameters.learning_rate))
    initial_model = reference.initialize_parameters(
        network.inputs, hidden=network.hidden, generator=keyed_generator(key, "start")
    )
    transport = EpochTransport(training_rows, hyperparameters, plan, key, device)
    rounds = run_rounds(transport, plan, prepared.encoding, schedule, initial_model, keyed_generator(key))
    models = [model for model, _ in rounds]

    local_tests = [select_rows(split.local_test) for split in splits.values()]
    curve = tuple(
        compute_pooled_accuracy([compute_confusion_matrix(network, model, rows) for rows in local_tests])
        for model in models
    )
    best_model = models[int(np.argmax(curve))]
    held_out = compute_confusion_matrix(network, best_model, select_rows(np.flatnonzero(prepared.held_out)))
    class_counts = tuple((int((~rows.labels).sum()), int(rows.labels.sum())) for rows in training_rows.values())
    return PrintedRun(curve, held_out, class_counts)


@implements("REP-6")
def compute_pooled_accuracy(matrices: Sequence[ConfusionMatrix]) -> float:
    """Return the mean accuracy of the banks' confusion `matrices`, weighted by row count."""
    row_counts = [matrix.row_count for matrix in matrices]
    return float(np.average([matrix.accuracy for matrix in matrices], weights=row_counts))


def compute_confusion_matrix(network: Network, parameters: Vector, rows: TrainingRows) -> ConfusionMatrix:
    """Classify the rows with a positive margin as laundering, and count the outcomes.

    The forward pass keeps the dtype of `rows`, float32, because a study of the full table scores 135 million rows.

    Args:
        network: The layer shapes.
        parameters: The flattened weights and biases.
        rows: The standardized features and their labels.

    Returns:
        The counts.
    """
    boundaries = np.cumsum([input_count * output_count for input_count, output_count in network.shapes])
    blocks = np.split(parameters.astype(rows.values.dtype), boundaries[:-1])
    layers = [block.reshape(shape) for block, shape in zip(blocks, network.shapes, strict=True)]
    predictions = np.empty(len(rows.labels), dtype=np.bool_)
    for start in range(0, len(predictions), _SCORING_CHUNK_SIZE):
        chunk = slice(start, start + _SCORING_CHUNK_SIZE)
        activations = rows.values[chunk]
        for layer in layers:
            activations = np.maximum(activations @ layer[:-1] + layer[-1], 0)
        predictions[chunk] = activations[:, 0] > 0
    tn, fp, fn, tp = np.bincount(2 * rows.labels + predictions, minlength=4).tolist()
    return ConfusionMatrix(tp, tn, fp, fn)


@implements("REP-7")
def compute_dpsgd_epsilon(plan: Plan, step_count: int) -> float:
    """Compute the ε of the DP-SGD steps alone, for one row of one bank.

    Args:
        plan: The run's plan. The first round is charged at its full noise, and later rounds at its minimum.
        step_count: Number of steps in the bank's epoch.

    Returns:
        ε at the plan's δ.
    """
    schedule = [
        (plan.compute_noise_multiplier(1.0), step_count),
        (plan.min_noise_multiplier, step_count * (plan.settings.rounds - 1)),
    ]
    return accounting.dpsgd_epsilon(sample_rate=1 / step_count, schedule=schedule, delta=plan.settings.delta)
