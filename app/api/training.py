"""`dpxfin train`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

from dpxfin.accounting import RunningTotal, read_running_total, record_run
from dpxfin.api.commands import build_command_line
from dpxfin.api.config import Config, load_settings
from dpxfin.api.runs import RunDirectory, RunState
from dpxfin.api.training_source import open_training_source
from dpxfin.api.warm_start import load_warm_start
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.partitions import Partition
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.schema import AMLWORLD_COLUMNS, Schema, Unit, summarize_columns
from dpxfin.federation.plan import Plan, create_plan, make_plan
from dpxfin.federation.responses import ResponseStore
from dpxfin.federation.settings import Method, ModelName, TrainingSettings
from dpxfin.mechanisms import new_key
from dpxfin.models.detector import ModuleFactory
from dpxfin.releases.statement import PrivacyStatement
from dpxfin.runtime.batch_spool import BatchSpool
from dpxfin.runtime.files import write_atomically
from dpxfin.validation.statistics import Detection

_WHOLE_PAYMENT_NOTE = "each payment is read as two rows; detection is measured on the higher of their scores"
_SINGLE_SIDE_NOTE = (
    "each payment is read as two rows; detection is measured on single rows, and with --split-date on payments"
)
_ESTIMATE_NOTE = "detection is estimated from the highest scores and a weighted sample of the other held-out rows"


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`.

    Attributes:
        path: The run's directory.
        release: Its release directory, which may leave the bank.
        report: The internal HTML report.
        data: A description of the training data.
        guarantee: Whether the release has a privacy guarantee.
        privacy: The content of privacy.json.
        detection: Metrics on raw held-out rows, or None if those rows lack a class.
        running_total: The total of this user's runs on tables with the same unit and column names. It is None for
            the built-in simulator, and if the state directory cannot be written.
        column_summary: Lines that say how the columns were read.
    """

    path: Path
    release: Path
    report: Path
    data: str
    guarantee: bool
    privacy: PrivacyStatement
    detection: Detection | None
    running_total: RunningTotal | None
    column_summary: tuple[str, ...] = ()


def train(
    data: "Data | None" = None,
    *,
    out: str | PathLike[str],
    epsilon: float | None = None,
    delta: float | None = None,
    noise_multiplier: float | None = None,
    method: Method | None = None,
    model: ModelName | None = None,
    banks: int | None = None,
    min_honest_banks: int | None = None,
    partition: Partition | None = None,
    unit: Unit | None = None,
    label: str | None = None,
    test: "Data | None" = None,
    split_date: str | None = None,
    ledger: str | PathLike[str] | None = None,
    warm_start: str | PathLike[str] | None = None,
    config: Config = None,
    seed: int | None = None,
    device: Literal["auto", "cpu", "cuda"] | None = None,
    resume: bool = False,
    module: ModuleFactory | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> TrainingResult:
    """Train a detector across simulated banks under differential privacy.

    A setting that is left as None takes its value from `config`, or else its default (docs/reference/settings.md).

    Args:
        data: A file, a DataFrame, or input that `dpxfin.spark` prepared. The default is the built-in simulator.
        out: A new directory for the run.
        epsilon: Each bank's ε for this run.
        delta: Each bank's δ for this run.
        noise_multiplier: The paper's σ, instead of `epsilon`.
        method: The aggregation method.
        model: The model family.
        banks: Number of banks.
        min_honest_banks: Share the noise, on the assumption that this many banks add their share.
        partition: How rows are assigned to banks.
        unit: The privacy unit.
        label: The label column of a table that is not in the AMLworld layout.
        test: Held-out rows. The default is a random 30% of `data`.
        split_date: Hold out the rows from this date on.
        ledger: A ledger directory that several runs share.
        warm_start: An earlier run or release, whose model, encoding, columns and unit this run continues.
        config: Further settings, as a TOML file or a mapping.
        seed: Makes the run repeatable, and voids its guarantee.
        device: Where to train.
        resume: Finish the interrupted run in `out`.
        module: A function from the number of features to a custom network.
        progress: Receives a message at each stage and round.

    Returns:
        The run's paths, privacy statement, detection metrics and running total.

    Raises:
        ValueError: If a setting or the data is invalid, `out` exists, or a ledger is damaged or in use.
    """
    options = {
        "epsilon": epsilon,
        "delta": delta,
        "noise_multiplier": noise_multiplier,
        "method": method,
        "model": model,
        "banks": banks,
        "min_honest_banks": min_honest_banks,
        "partition": partition,
        "unit": unit,
        "split_date": split_date,
        "seed": seed,
        "device": device,
        "label": label,
    }
    settings, data_settings = load_settings(config, **options)  # type: ignore[arg-type]
    initial = None if warm_start is None else load_warm_start(warm_start, module)
    if initial is not None:
        fixed = {
            key: value for key, value in initial.get_model_settings().items() if key not in settings.model_fields_set
        }
        settings, _ = load_settings(config, **(options | fixed))  # type: ignore[arg-type]
        initial.validate_settings(settings)
    directory = RunDirectory(Path(out))
    saved_state = directory.read_state() if resume else None
    if saved_state is None:
        directory.require_absent()
    shared_ledger = None if ledger is None else Path(ledger).resolve()
    if shared_ledger is not None and shared_ledger.is_relative_to(directory.path.resolve()):
        raise ValueError("the ledger outlives a run, so it must be outside the run's directory")

    with ExitStack() as stack:
        progress("Reading the table")
        key = new_key(settings.seed) if saved_state is None else bytes.fromhex(saved_state.key)
        temporary_directory = next(parent for parent in directory.path.resolve().parents if parent.is_dir())
        source = open_training_source(data, settings, data_settings, saved_state, initial)
        settings, schema = source.settings, source.schema
        # Arrow releases the GIL, so the accountant loads and calibrates while a large table is parsed.
        pool = stack.enter_context(ThreadPoolExecutor(1))
        pending_plan = pool.submit(_create_run_plan, schema, settings, module is not None, initial is not None)
        if schema.unit == "customer":  # its features import Numba, and two threads must not import SciPy at once
            wait([pending_plan])
        spool = stack.enter_context(BatchSpool(temporary_directory))
        consortium, digest = source.read_consortium(key, test, spool, temporary_directory, progress)
        state = RunState.create_initial(settings, schema, digest, shared_ledger)
        state = state.model_copy(update={"key": key.hex(), "initial_model_sha256": initial and initial.model_sha256})
        if saved_state is not None:
            directory.require_same_inputs(saved_state, state)
            state = saved_state

        plan = pending_plan.result()

        # The kernel and the report take seconds to load, so bad input is rejected before them.
        from dpxfin.federation.coordination import check_model
        from dpxfin.federation.simulation import train_federation
        from dpxfin.releases.manifest import assemble_release, write_release
        from dpxfin.validation.held_out import measure_held_out_rows
        from dpxfin.validation.reporting import Provenance, render, to_json
        from dpxfin.validation.run_report import build_run_report, collect_run_metrics

        settings.require_enough_banks(len(consortium.banks))
        check_model(settings, module)
        ledgers = stack.enter_context(directory.open(state, list(consortium.banks), resume=resume))
        default_ledger = None if data is None else _record_in_default_ledger(state, plan, directory.get_start_time_ns())
        outcome = train_federation(
            consortium.banks,
            settings,
            plan=plan,
            key=key,
            response_stores={
                name: ResponseStore(ledgers[name], state.run, directory.get_response_directory(name))
                for name in consortium.banks
            },
            total_directory=directory.total_directory,
            module=module,
            initial=None if initial is None else initial.detector,
            progress=lambda round_number, _: progress(f"Round {round_number} of {settings.rounds}"),
        )
        ledger_texts = {name: bank_ledger.text() for name, bank_ledger in ledgers.items()}
        files, statement, card = assemble_release(
            outcome.detector,
            plan,
            state.run,
            ledger_texts,
            shared=shared_ledger is not None,
            release_format=state.format,
            earlier_runs=() if initial is None else initial.runs,
        )

        progress("Measuring on held-out rows")
        # A random split holds out customers, so it separates the two sides of most payments.
        has_sides, has_whole_payments = count_sides(schema) > 1, test is not None or settings.split_date is not None
        held_out = measure_held_out_rows(
            outcome.detector,
            consortium.test,
            merge_sides=has_sides and has_whole_payments,
            directory=temporary_directory,
        )
        detection, column_summary = held_out.detection, summarize_columns(schema)
        if has_sides:
            column_summary.append(_WHOLE_PAYMENT_NOTE if has_whole_payments else _SINGLE_SIDE_NOTE)
        if held_out.is_estimated:
            column_summary.append(_ESTIMATE_NOTE)
        metrics = collect_run_metrics(consortium, outcome, detection, state.data_sha256)
        command = build_command_line(
            "train", data, out=out, test=test, ledger=ledger, warm_start=warm_start, config=config, **options
        )
        provenance = Provenance.capture(command, {**settings.model_dump(), "data": data_settings})
        write_atomically(directory.internal / "metrics.json", to_json(metrics))
        write_atomically(directory.internal / "baseline.json", held_out.baseline.model_dump_json())
        write_atomically(
            directory.internal / "report.html", render(build_run_report(metrics, outcome, card, provenance))
        )
        write_release(directory.release, files)
    report = directory.internal / "report.html"
    running_total = None if default_ledger is None else read_running_total(default_ledger)
    return TrainingResult(
        directory.path,
        directory.release,
        report,
        metrics.data,
        statement.guarantee,
        statement,
        detection,
        running_total,
        tuple(column_summary),
    )


def _create_run_plan(schema: Schema, settings: TrainingSettings, has_module: bool, is_warm_start: bool) -> Plan:
    if is_warm_start:
        return make_plan(settings, (), has_module=has_module)
    return create_plan(schema, settings, has_module=has_module)


def _record_in_default_ledger(state: RunState, plan: Plan, start_time_ns: int) -> Path | None:
    """Record the run before it releases anything, so that an interrupted run counts too."""
    # Runs with one seed share an id. The state file's timestamp tells them apart, and is unchanged on resuming.
    run = state.run if state.settings.seed is None else f"{state.run}-{start_time_ns}"
    return record_run(plan.create_reservation(run), list_column_names(state.table))


def list_column_names(schema: Schema) -> list[str]:
    """List the columns in every role, so that ignoring or declaring a column does not start another total."""
    if schema.layout == "amlworld":
        return [*AMLWORLD_COLUMNS, schema.label]
    settings = schema.settings
    roles = [schema.label, settings.bank, settings.customer, settings.account, settings.counterparty, *settings.ignore]
    return [*(column.name for column in schema.columns), *schema.identifiers, *filter(None, roles)]
