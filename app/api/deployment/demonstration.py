"""`dpxfin deploy demo`: a complete consortium, as separate processes on loopback."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dpxfin.accounting.checkpoints import remove_anchors
from dpxfin.api.config import Config, read_config
from dpxfin.api.deployment.execution import DeploymentResult, train
from dpxfin.api.deployment.initialization import InitResult, init
from dpxfin.api.runs import RunDirectory
from dpxfin.api.scoring import load_release
from dpxfin.datasets import partitions
from dpxfin.datasets.builtin import DEFAULT_ROW_COUNT, create_simulated_source
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.schema import Schema
from dpxfin.datasets.table import Table, read_table
from dpxfin.deployment.coordinator import RunFailedError
from dpxfin.deployment.processes import ChildProcess, configure_flower_environment, find_free_port, spawn_child
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.releases.verification import Verification, verify

if TYPE_CHECKING:
    from dpxfin.validation.statistics import Detection

BANKS = ("bank-1", "bank-2", "bank-3")
_DEMO_SETTINGS = {"rounds": 10, "local_steps": 20}  # the default 200 steps, in fewer round trips
_CLI_ENTRY_POINT = "dpxfin.cli:main"


@dataclass(frozen=True)
class DemoResult:
    """The result of `demo`.

    Attributes:
        run: The finished run.
        keys: The directory of the banks' public keys.
        verification: The result of verifying the release against those keys.
        detection: Metrics on held-out simulated rows, or None if those rows have only one class.
    """

    run: DeploymentResult
    keys: Path
    verification: Verification
    detection: "Detection | None"


def demo(
    *,
    out: str | PathLike[str],
    rows: int = DEFAULT_ROW_COUNT,
    secure_aggregation: bool = False,
    config: Config = None,
    progress: Callable[[str], None] = lambda message: None,
) -> DemoResult:
    """Set up three banks on simulated rows, train, verify the release, and remove everything except the run.

    Args:
        out: A new directory for the run.
        rows: The number of simulated transactions.
        secure_aggregation: Reveal only the sum of the round responses.
        config: Training settings, as in `dpxfin.train`.
        progress: Called with a status message at each stage.

    Returns:
        The run, its verification and its detection metrics.

    Raises:
        ValueError: `out` exists, or a setting is invalid.
        RunFailedError: A process failed or timed out.
    """
    path = Path(out)
    RunDirectory(path).require_absent()
    configure_flower_environment()
    import flwr  # noqa: F401  reports a missing extra once, instead of in four child processes

    settings = {**_DEMO_SETTINGS, **({"method": "dp-fedavg"} if secure_aggregation else {}), **read_config(config)[0]}
    with TemporaryDirectory(prefix="dpxfin-demo-") as name, ExitStack() as cleanup:
        scratch_directory = Path(name)
        progress("Initializing the consortium")
        consortium = init(
            scratch_directory / "consortium",
            BANKS,
            port=find_free_port(),
            quorum=len(BANKS),
            secure_aggregation=secure_aggregation,
            with_keys=True,
            config=settings,
        )
        for bank_directory in consortium.banks.values():
            cleanup.callback(remove_anchors, bank_directory)
            with (bank_directory / "policy.toml").open("a") as policy:  # the rows are simulated
                policy.write(f"min_honest_banks = {consortium.agreement.settings.min_honest_banks}\n")
        files, test_table = _write_simulated_files(scratch_directory, rows, consortium.agreement.table)
        with start_parties(consortium, files, scratch_directory):
            run = train(consortium.coordinator, out=path, progress=progress)
        keys = shutil.copytree(consortium.coordinator / "keys", path / "keys")

    from dpxfin.validation.statistics import evaluate

    progress("Verifying the release")
    scores, labels = load_release(path).compute_scores(test_table.values), test_table.labels
    detection = (
        evaluate(scores, labels, clusters=test_table.accounts, rng=0) if 0 < labels.sum() < len(labels) else None
    )
    return DemoResult(run, keys, verify(path, keys=keys), detection)


@contextmanager
def start_parties(
    consortium: InitResult, files: Mapping[str, Path], log_directory: Path
) -> Iterator[dict[str, ChildProcess]]:
    """Run `deploy coordinator` and `deploy bank` as child processes until the block ends.

    Args:
        consortium: The parties' directories.
        files: The data file of each bank to start, by name.
        log_directory: Receives each process's output, as NAME.log.

    Yields:
        The processes, by bank name or "coordinator".
    """
    commands: dict[str, tuple[object, ...]] = {"coordinator": ("coordinator", consortium.coordinator)}
    commands |= {name: ("bank", consortium.banks[name], file) for name, file in files.items()}
    with ExitStack() as stack:
        processes = {}
        for name, arguments in commands.items():
            log = stack.enter_context((log_directory / f"{name}.log").open("ab"))
            processes[name] = stack.enter_context(spawn_child(_CLI_ENTRY_POINT, "deploy", *arguments, log_file=log))
        try:
            yield processes
        except RunFailedError as error:
            failed_names = [name for name, process in processes.items() if process.poll()]
            log_tails = (
                f"\n{name}: {(log_directory / f'{name}.log').read_text(errors='replace')[-300:]}"
                for name in failed_names
            )
            raise RunFailedError(str(error) + "".join(log_tails)) from None
        finally:
            for name in files:  # before the coordinator, so that their nodes can deregister
                processes[name].terminate()


def _write_simulated_files(directory: Path, rows: int, schema: Schema) -> tuple[dict[str, Path], Table]:
    """Write one file for each bank, partitioned by sender, and return the files and the held-out rows."""
    source, key = create_simulated_source(rows), new_key(0)
    table, raw_rows = read_table(source, schema=schema), pa.Table.from_batches([batch for batch, _ in source.read()])
    is_test = partitions.select_held_out_rows(table, keyed_generator(key, "split"))
    assignment = partitions.assign_banks(table, keyed_generator(key, "partition"), banks=len(BANKS))
    files, side_count = {name: directory / f"{name}.parquet" for name in BANKS}, count_sides(schema)
    for name, row_indices in partitions.group_training_rows(table, assignment, ~is_test).items():
        sent_indices = row_indices[row_indices % side_count == 0] // side_count
        pyarrow.parquet.write_table(raw_rows.take(sent_indices), files[name])
    return files, table.select(np.flatnonzero(is_test))
