"""A strategy and a client for existing Flower apps. See docs/guides/deployment.md."""

from collections.abc import Callable, Iterable
from functools import partial
from logging import INFO
from os import PathLike
from pathlib import Path
from typing import override

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.clientapp import ClientApp
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from dpxfin.api.deployment.directories import BankDirectory, CoordinatorDirectory
from dpxfin.api.deployment.execution import DEFAULT_TIMEOUT, DeploymentResult, publish_release
from dpxfin.api.runs import RunDirectory
from dpxfin.deployment.coordinator import RemoteBanks, extract_payloads
from dpxfin.deployment.flower.channel import ACTION, GridChannel
from dpxfin.deployment.flower.client import handle_message
from dpxfin.federation.coordination import build_federation_result, create_model_factory, start_server
from dpxfin.mechanisms import new_key


def bank_app(app: ClientApp | None = None) -> ClientApp:
    """Add a bank to a ClientApp, under the message type `train.dpxfin`.

    The node's operator sets `dpxfin-folder` and `dpxfin-data` in `--node-config` to the bank's directory and rows.
    A SuperNode that runs submitted apps can be sent an app without these checks; `dpxfin deploy bank` runs none.

    Args:
        app: The app to extend. The default is a new one.

    Returns:
        The app.
    """
    app = app or ClientApp()

    @app.train(ACTION)
    def handle_train_message(message: Message, context: Context) -> Message:
        directory, data = (str(context.node_config.get(key, "")) for key in ("dpxfin-folder", "dpxfin-data"))
        # Flower starts a process for each message, so reading the rows must count towards the response's deadline.
        return handle_message(message, partial(BankDirectory(directory).open_service, data, preload=False))

    return app


class ConsortiumStrategy(Strategy):
    """The consortium's plan as a Flower strategy.

    Args:
        directory: The coordinator's directory.
        out: A new directory, to which `start` writes the run.
        seed: Fixes the initial model and the selection of banks. It is never sent to a bank.

    Attributes:
        deployed: The finished run, once `start` has returned.

    Raises:
        ValueError: The directory is invalid, or the consortium uses secure aggregation.
    """

    def __init__(self, directory: str | PathLike[str], *, out: str | PathLike[str], seed: int | None = None) -> None:
        files, self._run = CoordinatorDirectory(directory), RunDirectory(Path(out))
        self._config, self._signing_keys = files.config, files.read_signing_keys()
        self._run_key = new_key(seed)
        self.deployed: DeploymentResult | None = None
        if self._config.uses_secure_sums:
            raise ValueError("A secure sum does not work within a Message API strategy. Use `dpxfin deploy train`.")

    @override
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Query the counts and histograms, which fix the model's shape, and then run Flower's round loop.

        The arguments are those of `Strategy.start`. The plan fixes all but `grid`, `timeout` and `evaluate_fn`.
        """
        schema, settings = self._config.table, self._config.settings
        if initial_arrays is not None or num_rounds not in (None, settings.rounds) or train_config or evaluate_config:
            raise ValueError(
                f"consortium.json fixes the initial model, the settings and num_rounds = {settings.rounds}. "
                "Omit initial_arrays, num_rounds, train_config and evaluate_config."
            )
        self._run.require_absent()
        self._channel = GridChannel(grid, self._signing_keys)
        self._banks = RemoteBanks(self._config, self._signing_keys, self._channel, timeout=timeout)
        self._banks.offer_run()
        model_factory = create_model_factory(settings, self._run_key)
        self._rounds = start_server(self._banks, schema, self._banks.plan, self._run_key, model_factory)
        initial_model = ArrayRecord([self._rounds.model])
        result = super().start(grid, initial_model, settings.rounds, timeout, evaluate_fn=evaluate_fn)
        outcome = build_federation_result(self._banks, self._rounds, schema)
        self.deployed = publish_release(self._banks, outcome, self._run)
        return result

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return one message for each selected bank, with that bank's noise factor."""
        (self._rounds.model,) = arrays.to_numpy_ndarrays()
        self._requests = self._rounds.create_requests()
        return self._channel.build_messages(self._banks.encode_requests(self._requests))

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Validate and aggregate the replies. Each metric lists the banks in the order of consortium.json."""
        responses = self._banks.accept_responses(self._requests, self._channel.unwrap_responses(replies))
        record = self._rounds.aggregate_responses(extract_payloads(responses))
        metrics = {"weights": record.weights.tolist(), "noise-factors": record.noise_factors.tolist()}
        return ArrayRecord([self._rounds.model]), MetricRecord(metrics)

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return no message: a metric on a bank's rows would be a release that the plan does not charge."""
        return []

    @override
    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Return None, because no bank evaluates."""
        return None

    @override
    def summary(self) -> None:
        """Log the method, the number of banks and the quorum."""
        config = self._config
        log(INFO, "\t└──> %s across %d banks, quorum %d", config.settings.method, len(config.banks), config.quorum)
