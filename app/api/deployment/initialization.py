"""`dpxfin deploy init` and `dpxfin deploy keys`."""

import math
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from dpxfin.accounting import Ledger
from dpxfin.accounting.checkpoints import register_anchors
from dpxfin.api.config import Config, load_settings, validate_settings
from dpxfin.api.deployment.directories import BankDirectory, CoordinatorDirectory
from dpxfin.datasets.readers.sources import Data, create_batch_source
from dpxfin.datasets.schema import (
    AMLWORLD_COLUMNS,
    AMLWORLD_LABEL,
    Schema,
    apply_privacy_unit,
    infer_schema,
    open_table,
)
from dpxfin.datasets.settings import DataSettings
from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.credentials import generate_bank_keys, generate_certificates
from dpxfin.deployment.processes import LOOPBACK
from dpxfin.federation.plan import Plan, create_plan
from dpxfin.federation.settings import DEFAULT_EPSILON, TrainingSettings
from dpxfin.releases.card import format_budget
from dpxfin.runtime.files import require_new_path, stage_output, write_atomically

DEFAULT_PORT = 9443
_MAX_RUN_COUNT = 10_000
_POLICY_TEMPLATE = """\
# This bank's local policy. No message can change it. Restart the bank after an edit.
name = "{name}"
lifetime_epsilon = {epsilon:.12g}  # of all runs on ledger.jsonl together
lifetime_delta = {delta:.12g}
floor = {floor:.4g}  # the minimum noise multiplier that a plan may use
unit = "{unit}"
"""
_ASSUMPTION_TEMPLATE = """\
# The consortium shares the noise. If every other bank colludes, a run gives {collusion_budget}.
# The bank takes part only if you accept that, by removing the # from the next line.
# min_honest_banks = {min_honest_banks}
"""


@dataclass(frozen=True)
class InitResult:
    """The directories that `init` wrote.

    Attributes:
        coordinator: The coordinator's directory.
        banks: Each bank's directory, by name.
        agreement: The content of consortium.json.
        epsilon: The ε that one run costs each bank.
        with_keys: Whether the banks' private keys were generated too.
        collusion_epsilon: That ε if every other bank colludes, or None if each bank adds all of its noise.
    """

    coordinator: Path
    banks: dict[str, Path]
    agreement: ConsortiumConfig
    epsilon: float | None
    with_keys: bool
    collusion_epsilon: float | None = None


def init(
    out: str | PathLike[str],
    banks: Sequence[str],
    *,
    sample: "Data | None" = None,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    quorum: int | None = None,
    runs: int = 1,
    secure_aggregation: bool = False,
    min_honest_banks: int | None = None,
    with_keys: bool = False,
    epsilon: float | None = None,
    delta: float | None = None,
    method: str | None = None,
    model: str | None = None,
    unit: str | None = None,
    label: str | None = None,
    config: Config = None,
) -> InitResult:
    """Write the coordinator's directory and one for each bank.

    Args:
        out: A new directory that receives `coordinator` and `banks/NAME`.
        banks: The banks' names, in lower case.
        sample: A table with the banks' columns. Only its column names and types are used, so a few synthetic rows
            suffice. The default schema is AMLworld's.
        host: The name or address at which banks reach the coordinator.
        port: The coordinator's TCP port.
        quorum: The number of banks that each step needs. The default is a majority, or all with shared noise.
        runs: The number of runs that each bank's initial lifetime budget allows.
        secure_aggregation: Reveal only the sum of the round responses. Each bank still adds all of its noise.
        min_honest_banks: Share the noise, as in `dpxfin.train`. Each bank must allow it in its policy.
        with_keys: Generate the banks' private keys here. This suits only a trial.
        epsilon: Each bank's ε for one run.
        delta: Each bank's δ for one run.
        method: The aggregation method, as in `dpxfin.train`.
        model: The model family, as in `dpxfin.train`.
        unit: The privacy unit, as in `dpxfin.train`.
        label: The label column of `sample`.
        config: Further settings, as in `dpxfin.train`.

    Returns:
        The directories and the configuration.

    Raises:
        ValueError: `out` exists, or an argument is invalid.
    """
    path = Path(out)
    require_new_path(path)
    if isinstance(banks, str):
        raise ValueError(f"banks must be a list of names, got the string {banks!r}")
    if not 1 <= runs <= _MAX_RUN_COUNT:
        raise ValueError(f"runs must be in [1, {_MAX_RUN_COUNT:,}], got {runs}")
    settings, data_settings = load_settings(
        config,
        label=label,
        epsilon=epsilon,
        delta=delta,
        method=method,
        model=model,
        unit=unit,
        min_honest_banks=min_honest_banks,
    )
    default_quorum = len(banks) if settings.shares_noise else len(banks) // 2 + 1
    fields = {
        "host": host,
        "port": port,
        "banks": tuple(banks),
        "quorum": default_quorum if quorum is None else quorum,
        "secure_aggregation": secure_aggregation,
        "settings": settings,
        "table": _infer_shared_schema(sample, data_settings, settings),
    }
    consortium = validate_settings(ConsortiumConfig, fields, "", {})
    if runs * settings.delta >= 1:
        raise ValueError(f"runs times delta must be below 1, got {runs} times {settings.delta:g}. Lower one of them.")
    plan, certificates = create_plan(consortium.table, settings), generate_certificates(host)
    with stage_output(path) as temporary:
        coordinator = CoordinatorDirectory(temporary / "coordinator")
        bank_directories = {name: BankDirectory(temporary / "banks" / name) for name in banks}
        for directory in (coordinator, *bank_directories.values()):
            write_atomically(directory.config_file, consortium.model_dump_json(indent=2) + "\n")
            write_atomically(directory.ca_certificate, certificates.ca_certificate)
        write_atomically(coordinator.certificate, certificates.server_certificate)
        _write_private_file(coordinator.key, certificates.server_key)
        _write_private_file(coordinator.secret, secrets.token_hex(32).encode())
        coordinator.keys.mkdir()
        for name, bank in bank_directories.items():
            write_atomically(bank.policy_file, _format_initial_policy(name, plan, runs))
            if with_keys:
                shutil.copy(make_keys(bank.path), coordinator.keys)
        for bank in bank_directories.values() if with_keys and consortium.uses_secure_sums else ():
            shutil.copytree(coordinator.keys, bank.keys)
    if with_keys:
        for name in banks:  # the ledgers were created at a temporary path
            register_anchors((path / "banks" / name).resolve())
    return InitResult(
        path / "coordinator",
        {name: path / "banks" / name for name in banks},
        consortium,
        plan.compute_epsilon(),
        with_keys,
        plan.collusion_epsilon,
    )


def make_keys(directory: str | PathLike[str]) -> Path:
    """Generate a bank's private keys and its empty ledger.

    Args:
        directory: The bank's directory.

    Returns:
        The file of public keys, which the coordinator and auditors need.

    Raises:
        ValueError: The directory is not a bank's, or already has keys.
    """
    bank = BankDirectory(directory)
    keys = generate_bank_keys(bank.policy.name)
    for path in (bank.signing_key, bank.node_key, bank.secret, bank.public_keys):
        require_new_path(path)
    Ledger(bank.ledger, bank.policy.name).close()
    _write_private_file(bank.signing_key, keys.signing_key)
    _write_private_file(bank.node_key, keys.node_key)
    _write_private_file(bank.secret, secrets.token_hex(32).encode())
    write_atomically(bank.public_keys, keys.public_keys.model_dump_json(indent=2) + "\n")
    return bank.public_keys


def _infer_shared_schema(sample: "Data | None", data_settings: DataSettings, settings: TrainingSettings) -> Schema:
    if sample is None:
        if (
            data_settings.label
            or data_settings.ignore
            or data_settings.text
            or data_settings.bounds
            or data_settings.categories
            or data_settings.types
        ):
            raise ValueError("a label or column setting needs a table: pass --sample. Synthetic rows suffice.")
        sample = create_batch_source("AMLworld's header", (*AMLWORLD_COLUMNS, AMLWORLD_LABEL), list)
    source = open_table(sample, data_settings)
    return apply_privacy_unit(infer_schema(source, data_settings), source, settings.unit, settings.history)


def _format_initial_policy(name: str, plan: Plan, runs: int) -> str:
    """Return a policy.toml whose limits tolerate rounding differences in the accountant on the bank's machine."""
    settings = plan.settings
    budget = settings.epsilon or DEFAULT_EPSILON
    if settings.noise_multiplier is not None:
        budget = math.ceil(1001 * (plan.compute_epsilon() or 0.0)) / 1000
    template = _POLICY_TEMPLATE + _ASSUMPTION_TEMPLATE * settings.shares_noise
    return template.format(
        name=name,
        epsilon=runs * budget,
        delta=runs * settings.delta,
        floor=0.99 * plan.min_noise_multiplier,
        unit=settings.unit,
        min_honest_banks=settings.min_honest_banks,
        collusion_budget=format_budget(plan.collusion_epsilon, settings.delta),
    )


def _write_private_file(path: Path, content: bytes) -> None:
    with stage_output(path) as temporary:
        temporary.touch(0o600)
        temporary.write_bytes(content)
