"""The start and the end of a run on the server, which simulation and deployment share."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.schema import Schema
from dpxfin.federation.calibration import query_bias_correction
from dpxfin.federation.hyperparameters import Hyperparameters
from dpxfin.federation.messages import Transport
from dpxfin.federation.model_families import select_model_family
from dpxfin.federation.plan import Plan
from dpxfin.federation.round_mechanisms import ModelFactory
from dpxfin.federation.server import RoundCallback, RoundSummary, Server, query_hyperparameters, query_statistics
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.shared_totals import SummedBanks, SumTransport
from dpxfin.mechanisms import keyed_generator
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.models.sgd.model import Precision
from dpxfin.models.sgd.network import Network

_TRIAL_FEATURE_COUNT = 8


@dataclass(frozen=True)
class FederationResult:
    """The result of a run. All of it follows from noised responses and public settings.

    Attributes:
        plan: The plan that every bank followed.
        detector: The trained model.
        hyperparameters: The hyperparameters that the noised counts gave.
        rounds: The record of each round.
    """

    plan: Plan
    detector: Detector
    hyperparameters: Hyperparameters
    rounds: tuple[RoundSummary, ...]


def create_model_factory(settings: TrainingSettings, key: bytes, module: ModuleFactory | None = None) -> ModelFactory:
    """Return the function that builds the model from the number of features.

    Args:
        settings: The widths of the built-in network.
        key: Seeds the initial parameters of a user's module.
        module: Builds a user's module, in place of the built-in network.
    """
    if module is None:
        return partial(Network, hidden=settings.layers)
    from dpxfin.models.sgd.custom import build_custom_model

    return cache(partial(build_custom_model, module, seed=int(keyed_generator(key, "module").integers(2**62))))


def check_model(settings: TrainingSettings, module: ModuleFactory | None) -> None:
    """Reject a missing device or an unsuitable module, before any budget is reserved.

    Raises:
        ValueError: With the name of the device or the module.
    """
    select_training_device(settings.device)
    if module is not None:
        from dpxfin.models.sgd.custom import build_custom_model

        if settings.model == "trees":
            raise ValueError('give your own module or model = "trees", not both')
        build_custom_model(module, _TRIAL_FEATURE_COUNT, seed=0)


def run_federation(
    transport: Transport,
    schema: Schema,
    plan: Plan,
    key: bytes,
    *,
    module: ModuleFactory | None = None,
    initial: Detector | None = None,
    precision: Precision = "float32",
    progress: RoundCallback | None = None,
) -> FederationResult:
    """Run every step of `plan`, from the counts to the calibration.

    Args:
        transport: Delivers the requests. If the plan shares the noise, it must also be a `SumTransport`.
        schema: The banks' common schema.
        plan: The run's plan.
        key: Seeds the server's own choices, never a bank's noise.
        module: The user's custom network.
        initial: The model from which a warm start continues.
        precision: The floating-point type of the banks' gradients.
        progress: Called after each round with the number of finished rounds and the parameters.

    Returns:
        The trained model, with its plan and the record of its rounds.
    """
    model_factory = create_model_factory(plan.settings, key, module)

    def run_steps(transport: Transport, plan: Plan) -> FederationResult:
        server = start_server(transport, schema, plan, key, model_factory, initial)
        for finished_count, (parameters, _) in enumerate(server.run_rounds(transport), start=1):
            if progress is not None:
                progress(finished_count, parameters)
        return build_federation_result(transport, server, schema, module)

    if not plan.settings.shares_noise:
        return run_steps(transport, plan)
    summed_banks = SummedBanks(cast(SumTransport, transport), plan, model_factory, precision)
    return replace(run_steps(summed_banks, summed_banks.server_plan), plan=plan, rounds=tuple(summed_banks.records))


def start_server(
    transport: Transport,
    schema: Schema,
    plan: Plan,
    key: bytes,
    model_factory: ModelFactory,
    initial: Detector | None = None,
) -> Server:
    """Query the counts and histograms, and draw the initial model.

    Args:
        transport: Delivers the queries.
        schema: The banks' common schema.
        plan: The run's plan.
        key: Seeds the server's own choices, never a bank's noise.
        model_factory: Builds a network from the number of features.
        initial: The model and the encoding of a warm start, which replace the histograms and the random model.

    Returns:
        The server's state before the first round.
    """
    inputs = list_inputs(schema)
    if initial is None:
        encoding, hyperparameters = query_statistics(transport, plan, inputs)
    else:
        encoding, hyperparameters = initial.encoding, query_hyperparameters(transport, plan)
    parameters, aggregator = select_model_family(plan).initialize_model(
        inputs, encoding, hyperparameters, model_factory, keyed_generator(key, "start"), initial
    )
    selection_rng = keyed_generator(key, "selection")
    return Server(transport.names, plan, encoding, hyperparameters, parameters, selection_rng, aggregator)


def build_federation_result(
    transport: Transport, rounds: Server, schema: Schema, module: ModuleFactory | None = None
) -> FederationResult:
    """Calibrate the trained model where the plan allows it, and build the result.

    Args:
        transport: Delivers the calibration query.
        rounds: The server after the last round.
        schema: The banks' common schema.
        module: The user's custom network. It is not calibrated, since its scores may depend on other rows.
    """
    family, hyperparameters = select_model_family(rounds.plan), rounds.hyperparameters
    margin_shift = hyperparameters.margin_shift
    if rounds.plan.has_calibration and module is None:
        margin_shift += query_bias_correction(transport, rounds)
    detector = family.build_detector(schema, rounds.encoding, rounds.model, margin_shift, module)
    return FederationResult(rounds.plan, detector, hyperparameters, tuple(rounds.records))
