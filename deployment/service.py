"""A deployed bank: a `Bank` behind its policy, ledger, signing key and response deadlines."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dpxfin.accounting import BudgetExceeded, Ledger, LedgerError
from dpxfin.datasets.features.customer_history import CustomerColumns, compute_customer_history
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.stored_table import StoredTable
from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.deployment.deadlines import UNKNOWN_SIZE_SECONDS, TimeBudgets, measure_subnormal_seconds
from dpxfin.deployment.peer_keys import PeerKeys
from dpxfin.deployment.policy import BankPolicy, PolicyLedger
from dpxfin.deployment.protocol import (
    ChargedRequest,
    CloseRequest,
    Envelope,
    ErrorCode,
    HandshakeRequest,
    OfferRequest,
    ProtocolError,
    ProtocolRequest,
    Receipt,
    SignedResponse,
    SumRequest,
    SumStage,
)
from dpxfin.deployment.sum_participant import SumParticipant
from dpxfin.deployment.timer import ResponseTimer
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows, StoredBankRows
from dpxfin.federation.coordination import check_model
from dpxfin.federation.messages import CalibrationRequest, CountRequest, RequestRejectedError, SizeRequest, TrainRequest
from dpxfin.federation.plan import create_plan
from dpxfin.federation.responses import ResponseLostError, ResponseStore
from dpxfin.mechanisms.masking import MaskingError
from dpxfin.releases.signing import sign_message
from dpxfin.runtime.files import write_atomically
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

logger = logging.getLogger("dpxfin.bank")
_ERROR_CODES = (
    (RequestRejectedError, ErrorCode.OUTSIDE_PLAN),
    (ResponseLostError, ErrorCode.RESPONSE_LOST),
    (MaskingError, ErrorCode.BAD_SUM),
    (BudgetExceeded, ErrorCode.LIFETIME_BUDGET),
    (LedgerError | OSError, ErrorCode.STORAGE),
)


@contextmanager
def convert_errors_to_codes() -> Iterator[None]:
    """Convert any exception to a `ProtocolError`. Its text, which may quote a row, goes only to the bank's log."""
    try:
        yield
    except ProtocolError as error:
        logger.warning("Responded with code %d: the bank %s", error.code, error.code.description)
        raise
    except Exception as error:
        code = next((code for error_type, code in _ERROR_CODES if isinstance(error, error_type)), ErrorCode.FAILED)
        logger.warning("Responded with code %d: %s", code, error, exc_info=code is ErrorCode.FAILED)
        raise ProtocolError(code) from None


class BankService:
    """Handles the coordinator's requests, one at a time. A bank may restart, or first join, between any two.

    Args:
        config: The bank's copy of the consortium's configuration.
        policy: The bank's policy.
        load_table: Reads the bank's rows. It is called once, by `preload_table` or by the first request for rows.
        ledger: The bank's open ledger.
        signing_key: The bank's private signing key.
        responses_directory: Where charged responses are stored, so that a repeated request is not charged again.
        timer: Delays all work on rows until its deadline.
        peer_keys: The other banks' public keys, for secure sums.

    Raises:
        ValueError: The plan or the ledger conflicts with `policy`, or the device is unavailable.
    """

    def __init__(
        self,
        config: ConsortiumConfig,
        policy: BankPolicy,
        load_table: Callable[[], StoredTable],
        *,
        ledger: PolicyLedger,
        signing_key: Ed25519PrivateKey,
        responses_directory: Path,
        timer: ResponseTimer,
        peer_keys: PeerKeys,
    ) -> None:
        policy.validate_ledger(ledger)
        settings = config.settings.model_copy(update={"seed": policy.seed, "device": policy.device})
        self.config, self.name, self.plan = config, policy.name, create_plan(config.table, settings)
        policy.validate_plan(self.plan)
        self._warm_plan, self._requested_plan = self.plan.omit_histograms(), self.plan
        check_model(settings, None)
        self.ledger, self._responses_directory, self._timer = ledger, responses_directory, timer
        self._load_table, self._sign = load_table, partial(sign_message, signing_key)
        self._rows: StoredBankRows | None = None
        self._bank: Bank | None = None  # of the run that sent the last request
        self._last_round: TrainRequest | None = None  # the round that `_bank` computed last
        self._size_request = SizeRequest() if settings.shares_noise else CountRequest()
        self._sums = SumParticipant(
            self.name,
            signing_key,
            config,
            self.plan,
            peer_keys,
            validate_request=self._require_unused_share,
            compute_share=self._compute_payload,
        )

    @implements("DEP-8")
    def preload_table(self) -> None:
        """Compile the kernel and read the rows before serving.

        A coordinator can time a restart during a run, so the read is delayed while the last run's counts are stored.
        """
        self._warm_up_kernel()
        last_run_id = next(reversed(list(self.ledger.reservations)), None)
        budgets = None if last_run_id is None else self._find_budgets(last_run_id)
        with nullcontext() if budgets is None else self._timer.delay_startup(budgets.load_seconds):
            self._rows = StoredBankRows(self._load_table())

    @implements("DEP-2")
    def handle_request(self, envelope: Envelope, request: ProtocolRequest) -> SignedResponse:
        """Respond to one request. Call this within `convert_errors_to_codes`.

        Args:
            envelope: The run id and the coordinator's configuration.
            request: The request.

        Returns:
            The signed response. If the request reads rows, the call returns or raises at its deadline.
        """
        run_id, name = envelope.run, self.name
        if isinstance(request, HandshakeRequest):
            return SignedResponse(Receipt(bank=name, signature=self._sign("node", name, run_id)))
        self._validate_envelope(envelope)
        # The ledger rejects a second, different reservation, so a run cannot change its plan.
        self._requested_plan = self._warm_plan if envelope.warm_start else self.plan
        if self.config.is_masked(request):
            raise ProtocolError(ErrorCode.OUTSIDE_PLAN)
        if isinstance(request, OfferRequest):
            self._validate_run(run_id)
            return SignedResponse(Receipt(bank=name, signature=self._sign("offer", name, run_id)))
        if isinstance(request, CloseRequest):
            if run_id not in self.ledger.reservations:
                raise ProtocolError(ErrorCode.OUTSIDE_PLAN)
            if request.digest:
                return SignedResponse(Receipt(bank=name, signature=self._endorse_release(run_id, request.digest)))
            return SignedResponse(self._build_receipt(envelope, self._sign("offer", name, run_id)))

        if isinstance(request, SumRequest):
            messages = self._sums.run_stage(run_id, request)
            is_charged = request.stage is SumStage.MASK
            receipt = self._sign_charge(envelope, request.step) if is_charged else Receipt(bank=name, signature="")
            return SignedResponse(receipt, messages=messages)
        payload = self._create_store(run_id).load_response(request.step)
        if payload is None:
            payload = self._compute_payload(run_id, request)
        return SignedResponse(self._sign_charge(envelope, request.step), payload)

    def _sign_charge(self, envelope: Envelope, step: str) -> Receipt:
        logger.info("Run %s: responded to %s", envelope.run, step)
        digest = str(self.ledger.get_charged_digest(envelope.run, step))
        return self._build_receipt(envelope, self._sign("update", self.name, envelope.run, step, digest))

    def _require_unused_share(self, run_id: str, request: ChargedRequest) -> None:
        if self._bank is not None and self._bank.response_store.run == run_id:
            self._bank.require_unused_share(request)
        elif self.ledger.get_charged_digest(run_id, request.step) is not None:
            raise ResponseLostError(f"bank {self.name!r} has used its share of {request.step}")

    @implements("DEP-8")
    def _compute_payload(self, run_id: str, request: ChargedRequest) -> Vector:
        """Return the charged response, or the share for a secure sum. Rows are read only inside `delay_response`."""
        if (
            isinstance(request, TrainRequest | CalibrationRequest)
            and request.encoding.width > self.config.max_feature_count
        ):
            raise RequestRejectedError(
                f"bank {self.name!r}: encoding width must be at most {self.config.max_feature_count}, "
                f"got {request.encoding.width}"
            )
        self._timer.require_not_halted()
        bank, counts = self._open_run(run_id)
        if request.step == self._size_request.step:
            return counts
        bank.validate_request(request)
        if is_masked := self.config.is_masked(request):
            bank.require_unused_share(request)
        budgets, last_round = TimeBudgets(self.config, counts, self.plan.size_noise), self._last_round
        self._last_round = None  # after an error, the content of the bank's caches is unknown
        with self._timer.delay_response(partial(budgets.compute_budget, request, last_round)):
            payload = bank.compute_share(request) if is_masked else bank.respond(request)
        self._last_round = request if isinstance(request, TrainRequest) else last_round
        return payload

    def _open_run(self, run_id: str) -> tuple[Bank, Vector]:
        """Return the run's bank and noised counts. The counts are charged now if the coordinator skipped them."""
        store = self._create_store(run_id)
        counts = store.load_response(self._size_request.step)
        if counts is not None and self._bank is not None and self._bank.response_store.run == run_id:
            return self._bank, counts
        self._validate_run(run_id)
        if must_load := self._rows is None:
            self._warm_up_kernel()

        def compute_budget() -> float:
            budgets = self._find_budgets(run_id)
            return UNKNOWN_SIZE_SECONDS if budgets is None else budgets.query_seconds + must_load * budgets.load_seconds

        with self._timer.delay_response(compute_budget):
            self._bank = self._last_round = None
            self._rows = self._rows or StoredBankRows(self._load_table())
            bank = self._bank = Bank(self._rows, self._requested_plan, store)
            return bank, bank.respond(self._size_request)

    def _create_store(self, run_id: str) -> ResponseStore:
        return ResponseStore(self.ledger, run_id, self._responses_directory / run_id)

    def _find_budgets(self, run_id: str) -> TimeBudgets | None:
        with suppress(ResponseLostError, OSError):
            if (counts := self._create_store(run_id).load_response(self._size_request.step)) is not None:
                return TimeBudgets(self.config, counts, self.plan.size_noise)
        return None

    def _validate_run(self, run_id: str) -> None:
        """Raise unless the bank could reserve the plan for this run. No row is read."""
        self._timer.require_not_halted()
        self.ledger.validate_reservation(self._requested_plan.create_reservation(run_id))

    def _warm_up_kernel(self) -> None:
        """Run one round on a constant table and a ledger in memory, so that no deadline includes compilation."""
        measure_subnormal_seconds()
        settings = self.plan.settings
        if self.config.table.unit == "customer" and self.config.table.history:
            columns = CustomerColumns(np.zeros(1, np.int64), np.zeros(1))
            compute_customer_history(columns, ["day_count"], np.empty((1, 1), np.float32))
        if settings.model == "trees":
            if settings.unit != "transaction":
                from dpxfin.models.trees.unit_sums import sum_clipped_units

                sum_clipped_units(np.zeros(1, np.uint8), np.zeros((2, 1)), np.zeros(1, np.intp))
            return
        values, labels = np.zeros((1024, 1), np.float32), np.ones(1024, np.bool_)
        accounts = np.arange(1024, dtype=np.uint64) if settings.unit != "transaction" else None
        bank = Bank(BankRows(values, labels, accounts), self.plan, ResponseStore(Ledger(None, self.name), "warm-up"))
        encoding = Encoding(np.zeros(1, np.int64), np.ones((5, 1), np.float32))
        parameters, sample_rates = np.zeros(self.config.count_parameters(1)), (settings.sample_rate,) * 2
        bank.compute_share(TrainRequest(0, parameters, encoding, 1.0, sample_rates, 1.0, 0.0))
        if self.plan.has_calibration:
            bank.compute_share(CalibrationRequest(parameters, encoding))

    def _validate_envelope(self, envelope: Envelope) -> None:
        """Compare the coordinator's settings with the bank's copy, which alone determines the training."""
        settings = envelope.settings
        if settings.get("seed") is not None:
            raise ProtocolError(ErrorCode.SEED)
        if settings.get("method") == "fedavg" or settings.get("noise_multiplier") == 0:
            raise ProtocolError(ErrorCode.NO_NOISE)
        if envelope.agreement != self.config.digest or settings != self.config.settings.model_dump(mode="json"):
            raise ProtocolError(ErrorCode.CONFIG_MISMATCH)

    def _build_receipt(self, envelope: Envelope, signature: str) -> Receipt:
        new_lines = self.ledger.text()[envelope.known :]
        head_signature = self._sign("head", self.name, self.ledger.head)
        return Receipt(bank=self.name, signature=signature, ledger=new_lines, head_signature=head_signature)

    def _endorse_release(self, run_id: str, digest: str) -> str:
        """Sign one release for each run, with the ledger's current head, so that an older ledger does not verify."""
        path = self._responses_directory / f"released-{run_id}"  # outside the run's directory, which may be removed
        if not path.exists():
            write_atomically(path, f"{digest} {self.ledger.head}")
        endorsed_digest, _, head = path.read_text().rpartition(" ")
        if endorsed_digest != digest:
            raise ProtocolError(ErrorCode.OUTSIDE_PLAN)
        logger.info("Run %s: endorsed the release %s", run_id, digest)
        return self._sign("release", self.name, run_id, digest, head)
