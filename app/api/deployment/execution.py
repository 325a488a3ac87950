"""`dpxfin deploy coordinator`, `deploy bank` and `deploy train`."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dpxfin.api.deployment.directories import BankDirectory, CoordinatorDirectory
from dpxfin.api.runs import RunDirectory, RunState
from dpxfin.api.warm_start import WarmStart, load_warm_start
from dpxfin.datasets.prepared import has_same_inputs
from dpxfin.datasets.readers.sources import Data
from dpxfin.deployment.coordinator import Incident, RemoteBanks
from dpxfin.deployment.processes import configure_flower_environment
from dpxfin.mechanisms import new_key
from dpxfin.mechanisms.arguments import require_non_negative, require_positive
from dpxfin.releases.manifest import ENDORSEMENTS, SIGNATURES, assemble_release, compute_endorsed_digest, write_release
from dpxfin.releases.statement import RELEASE_FORMAT, EarlierRun, PrivacyStatement, ReleaseFormat
from dpxfin.runtime.files import write_atomically

if TYPE_CHECKING:
    from dpxfin.federation.coordination import FederationResult

DEFAULT_TIMEOUT = 120.0
DEFAULT_ADMISSION_TIMEOUT = 90.0
_MAX_TIMEOUT = 86_400.0


@dataclass(frozen=True)
class DeploymentResult:
    """A finished run of a deployment.

    Attributes:
        path: The run's directory.
        release: The release inside it.
        guarantee: Whether the release is differentially private. It is false if any bank's policy has a seed.
        privacy: The release's privacy statement.
        incidents: Each step that continued without a bank, with the reason.
    """

    path: Path
    release: Path
    guarantee: bool
    privacy: PrivacyStatement
    incidents: tuple[Incident, ...]


def coordinator(directory: str | PathLike[str], *, listen: str | None = None) -> None:
    """Run the coordinator's SuperLink until interrupted.

    Args:
        directory: The coordinator's directory.
        listen: The address to bind. The default is `host` in consortium.json.

    Raises:
        ValueError: The directory is incomplete, or the address cannot be bound.
    """
    files = CoordinatorDirectory(directory)
    bank_keys, config = files.read_bank_keys(), files.config
    configure_flower_environment()
    from dpxfin.deployment.flower.superlink import serve_superlink

    logging.getLogger("dpxfin.coordinator").info("Serving %d banks at %s", len(bank_keys), config.address)
    serve_superlink(
        listen or config.host,
        config.port,
        certificate=files.certificate,
        key=files.key,
        secret=files.secret.read_bytes(),
        banks=bank_keys.values(),
    )


def bank(directory: str | PathLike[str], data: Data, *, patience: float = DEFAULT_ADMISSION_TIMEOUT) -> NoReturn:
    """Serve a bank until interrupted.

    Args:
        directory: The bank's directory.
        data: The bank's rows.
        patience: The admission timeout: the seconds for which to retry while the coordinator rejects the node.

    Raises:
        ValueError: The directory, the ledger or `data` is invalid.
        RunFailedError: The admission timeout expired.
    """
    files, admission_timeout = BankDirectory(directory), require_non_negative("patience", patience)
    configure_flower_environment()
    with files.open_service(data) as service:
        from dpxfin.deployment.flower.supernode import serve_bank

        logging.getLogger("dpxfin.bank").info(
            "%s is ready for %s, with ε = %.4g of %g spent",
            service.name,
            files.config.address,
            service.ledger.compute_total()[0],
            files.policy.lifetime_epsilon,
        )
        serve_bank(
            service,
            ca_certificate=files.ca_certificate,
            node_key=files.node_key,
            secret=files.secret,
            admission_timeout=admission_timeout,
        )


def train(
    directory: str | PathLike[str],
    *,
    out: str | PathLike[str],
    resume: bool = False,
    warm_start: str | PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    seed: int | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> DeploymentResult:
    """Run the consortium's plan through a running coordinator, and write the release.

    Args:
        directory: The coordinator's directory.
        out: The run's directory, which must be new unless `resume` is set.
        resume: Continue the interrupted run in `out`.
        warm_start: An earlier release of the same schema and model, which this run continues without histograms.
        timeout: The seconds that each step waits for the banks. It must exceed their response deadlines.
        seed: Fixes the initial model and the selection of banks. It is never sent to a bank.
        progress: Called with a status message at each stage.

    Returns:
        The finished run.

    Raises:
        ValueError: An argument or the directory is invalid.
        RunFailedError: The coordinator is unreachable, or a step has no quorum. The run can be resumed.
    """
    files, run = CoordinatorDirectory(directory), RunDirectory(Path(out))
    signing_keys, config = files.read_signing_keys(), files.config
    if require_positive("timeout", timeout) > _MAX_TIMEOUT:
        raise ValueError(f"timeout must be at most {_MAX_TIMEOUT:,.0f} seconds, got {timeout:g}")
    initial = None if warm_start is None else load_warm_start(warm_start)
    state = prepare_run_state(files, run, resume=resume, seed=seed, initial=initial)
    configure_flower_environment()
    from dpxfin.deployment.flower.channel import GridChannel
    from dpxfin.deployment.flower.superlink import start_flower_run
    from dpxfin.deployment.secure_sums import select_transport_type

    progress("Connecting to the coordinator")
    with start_flower_run(files.read_endpoint(), timeout=timeout) as grid:
        channel = GridChannel(grid, signing_keys, keepalive=True)
        banks = select_transport_type(config)(
            config,
            signing_keys,
            channel,
            timeout=timeout,
            run_id=state.run,
            journal_directory=run.get_response_directory("journal"),
            is_warm_start=initial is not None,
        )
        return coordinate_run(banks, run, state, resume=resume, progress=progress, initial=initial)


def prepare_run_state(
    files: CoordinatorDirectory, run: RunDirectory, *, resume: bool, seed: int | None, initial: WarmStart | None = None
) -> RunState:
    """Load the state of an interrupted run, or create a new one.

    `initial` is the release of a warm start, and the other arguments are those of `train`.
    A coordinator has no rows, so `data_sha256` holds the digest of consortium.json.
    """
    config, initial_sha256 = files.config, initial and initial.model_sha256
    if initial is not None:
        initial.validate_settings(config.settings)
        if not has_same_inputs(initial.detector.schema, config.table):
            raise ValueError(
                f"warm_start {initial.path} has other columns, [data] settings or another unit than "
                f"{files.config_file}. Give a release of this consortium."
            )
    if resume:
        if (state := run.read_state()).data_sha256 != config.digest:
            raise ValueError(f"{run.path} cannot resume, because {files.config_file} changed. Restore that file.")
        if state.initial_model_sha256 != initial_sha256:
            raise ValueError(f"{run.path} cannot resume, since --warm-start changed. Repeat the same command.")
        return state
    run.require_absent()
    state = RunState.create_initial(config.settings, config.table, config.digest, None)
    return state.model_copy(update={"key": new_key(seed).hex(), "initial_model_sha256": initial_sha256})


def coordinate_run(
    banks: RemoteBanks,
    run: RunDirectory,
    state: RunState,
    *,
    resume: bool,
    progress: Callable[[str], None],
    initial: WarmStart | None = None,
) -> DeploymentResult:
    """Run every step through `banks`, whatever its channel, from `initial` if given. Write the release to `run`."""
    from dpxfin.federation.coordination import run_federation

    schema, settings, key = banks.config.table, banks.config.settings, bytes.fromhex(state.key)
    progress("Waiting for the banks")
    banks.offer_run()
    with run.open(state, [], resume=resume):
        progress("Querying counts and histograms" if initial is None else "Querying counts")
        outcome = run_federation(
            banks,
            schema,
            banks.plan,
            key,
            initial=None if initial is None else initial.detector,
            progress=lambda count, _: progress(f"Round {count} of {settings.rounds}"),
        )
        return publish_release(banks, outcome, run, state.format, () if initial is None else initial.runs)


def publish_release(
    banks: RemoteBanks,
    outcome: "FederationResult",
    run: RunDirectory,
    release_format: ReleaseFormat = RELEASE_FORMAT,
    earlier_runs: Sequence[EarlierRun] = (),
) -> DeploymentResult:
    """Assemble `outcome` and its `earlier_runs` in `release_format`, have `banks` endorse it, and write it to `run`."""
    from dpxfin.validation.reporting import to_json

    banks.update_ledgers()
    files, statement, _ = assemble_release(
        outcome.detector,
        outcome.plan,
        banks.run_id,
        banks.ledgers,
        shared=True,
        separate=True,
        release_format=release_format,
        earlier_runs=earlier_runs,
    )
    files[SIGNATURES] = banks.signatures.model_dump_json(indent=2).encode() + b"\n"
    files[ENDORSEMENTS] = (
        json.dumps(banks.collect_endorsements(compute_endorsed_digest(files)), indent=2).encode() + b"\n"
    )
    record = {
        "notice": "Internal to the coordinator. It is not computed from raw rows, but it shows how each bank behaved.",
        "banks": banks.names,
        "rounds": outcome.rounds,
        "incidents": banks.incidents,
    }
    write_atomically(run.internal / "coordination.json", to_json(record))
    write_release(run.release, files)
    return DeploymentResult(run.path, run.release, statement.guarantee, statement, tuple(banks.incidents))
