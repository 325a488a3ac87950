"""A whole consortium in one process, with the same banks, server and ledgers as a deployment."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpxfin.accounting import Ledger
from dpxfin.datasets.stored_table import StoredTable
from dpxfin.datasets.table import Table
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import create_bank_rows
from dpxfin.federation.consortium import Consortium as Consortium
from dpxfin.federation.consortium import create_consortium as create_consortium
from dpxfin.federation.coordination import FederationResult as FederationResult
from dpxfin.federation.coordination import check_model as check_model
from dpxfin.federation.coordination import create_model_factory as create_model_factory
from dpxfin.federation.coordination import run_federation
from dpxfin.federation.messages import Request, StatisticsRequest, TrainRequest, Transport, format_sum_id
from dpxfin.federation.plan import Plan, create_plan
from dpxfin.federation.responses import ResponseLostError, ResponseStore
from dpxfin.federation.server import RoundCallback
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.shared_totals import Total
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.mechanisms.shared_noise import from_fixed_point, to_fixed_point
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.models.sgd.devices import count_threads, select_training_device
from dpxfin.models.sgd.model import Execution, Precision
from dpxfin.runtime.files import write_atomically
from dpxfin.spec.arrays import Vector

_MAX_GPU_WORKER_COUNT = 128


@dataclass(frozen=True)
class LocalBanks:
    """The transport to banks in this process.

    Attributes:
        banks: The banks.
        worker_count: The number of banks that compute a round at the same time.
        total_directory: Where the totals of a run with shared noise are stored, if anywhere.
    """

    banks: Sequence[Bank]
    worker_count: int = 1
    total_directory: Path | None = None

    @property
    def names(self) -> Sequence[str]:
        """The names of the banks."""
        return [bank.name for bank in self.banks]

    def request_histograms(self, request: StatisticsRequest) -> Mapping[str, Vector]:
        """Send one count, histogram or calibration request to every bank, and return the responses by bank name."""
        return {bank.name: bank.respond(request) for bank in self.banks}

    def request_round(self, requests: Mapping[str, TrainRequest]) -> Mapping[str, Vector]:
        """Send each named bank its request. A bank that has lost its response misses the round."""

        def request_round(bank: Bank) -> Vector | None:
            try:
                return bank.respond(requests[bank.name])
            except ResponseLostError:
                return None

        banks = [bank for bank in self.banks if bank.name in requests]
        responses = self._map_banks(request_round, banks)
        return {bank.name: response for bank, response in zip(banks, responses, strict=True) if response is not None}

    def request_total(self, request: Request) -> Total | None:
        """Add the banks' shares in integers. Masks would cancel exactly, so one process has no need of them."""
        path = None if self.total_directory is None else self.total_directory / format_sum_id(request)
        if path is not None and path.is_file():
            return Total(np.frombuffer(path.read_bytes(), "<f8"), self.names)
        try:
            for bank in self.banks:
                bank.require_unused_share(request)
        except ResponseLostError:
            return None
        shares = self._map_banks(lambda bank: to_fixed_point(bank.compute_share(request)), self.banks)
        values = from_fixed_point(np.sum(shares, axis=0))
        if path is not None:
            write_atomically(path, values.astype("<f8").tobytes())
        return Total(values, self.names)

    def _map_banks[Result](self, function: Callable[[Bank], Result], banks: Sequence[Bank]) -> list[Result]:
        with ThreadPoolExecutor(self.worker_count) as pool:
            return list((pool.map if self.worker_count > 1 else map)(function, banks))


def train_federation(
    banks: Mapping[str, Table | StoredTable],
    settings: TrainingSettings,
    *,
    key: bytes | None = None,
    plan: Plan | None = None,
    response_stores: Mapping[str, ResponseStore] | None = None,
    total_directory: Path | None = None,
    module: ModuleFactory | None = None,
    initial: Detector | None = None,
    noise_source: NoiseSource | None = None,
    intercept: Callable[[LocalBanks], Transport] | None = None,
    progress: RoundCallback | None = None,
    precision: Precision = "float32",
) -> FederationResult:
    """Train one model across the banks.

    Args:
        banks: Each bank's rows, by name.
        settings: The run's public settings.
        key: The key of the server's own random choices. It never reaches a bank's noise.
        plan: The plan for `settings`, if the caller has calibrated it already.
        response_stores: Each bank's response store. By default the ledgers are in memory.
        total_directory: With shared noise, where each total is stored, so that the run can resume.
        module: Builds a user's module from the number of features.
        initial: The model from which a warm start continues. `plan` must then be that of a warm start.
        noise_source: The secret randomness of all banks. By default each bank has its own.
        intercept: Wraps the transport, so that a study can record or alter messages.
        progress: Called after each round with the number of finished rounds and the parameters.
        precision: The floating-point type of the gradients.

    Returns:
        The trained model, with its plan and the record of its rounds.
    """
    schema = next(iter(banks.values())).schema
    plan = plan or create_plan(schema, settings, has_module=module is not None)
    key = key or new_key(settings.seed)
    settings.require_enough_banks(len(banks))
    check_model(settings, module)
    response_stores = response_stores or {name: ResponseStore(Ledger(None, name), "study") for name in banks}
    model_factory = create_model_factory(settings, key, module)
    device = select_training_device(settings.device)
    # Banks whose threads wait for the GPU at the same time share its kernel launches.
    worker_count = min(count_threads() if device == "cpu" else _MAX_GPU_WORKER_COUNT, len(banks))
    execution = Execution(device, precision, max(1, count_threads() // worker_count))
    members = [
        Bank(
            create_bank_rows(rows),
            plan,
            response_stores[name],
            noise_source=noise_source,
            model_factory=model_factory,
            execution=execution,
        )
        for name, rows in banks.items()
    ]
    local_banks = LocalBanks(members, worker_count, total_directory)
    transport = local_banks if intercept is None else intercept(local_banks)
    return run_federation(
        transport, schema, plan, key, module=module, initial=initial, precision=precision, progress=progress
    )
