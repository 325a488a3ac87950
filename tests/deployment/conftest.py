import shutil
from contextlib import ExitStack
from copy import deepcopy
from functools import cache
from hashlib import sha256

import numpy as np
import pytest

from dpxfin.accounting import parse_ledger
from dpxfin.api.deployment import init
from dpxfin.api.deployment.directories import BankDirectory, CoordinatorDirectory
from dpxfin.api.deployment.execution import coordinate_run, prepare_run_state
from dpxfin.api.runs import RunDirectory
from dpxfin.api.warm_start import load_warm_start
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.table import read_table
from dpxfin.deployment import timer
from dpxfin.deployment.processes import configure_flower_environment, find_free_port
from dpxfin.deployment.protocol import (
    Envelope,
    ErrorCode,
    ProtocolError,
    SumRequest,
    SumStage,
    decode_request,
    decode_response,
    encode_request,
    encode_response,
)
from dpxfin.deployment.secure_sums import select_transport_type
from dpxfin.deployment.service import convert_errors_to_codes
from dpxfin.federation import plan as planning
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.mechanisms import new_key

configure_flower_environment()

BANK_NAMES = ("north", "south", "west")
SETTINGS = {"rounds": 3, "local_steps": 5, "hidden": [4]}
RUN_ID = "0123456789abcdef"
_make_cached_plan = cache(planning.make_plan)


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """Every party calibrates the same few plans, which is most of a test's time."""
    monkeypatch.setattr(
        planning, "make_plan", lambda settings, sizes, *options: _make_cached_plan(settings, tuple(sizes), *options)
    )
    monkeypatch.setattr(timer, "time", FakeClock())
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower-home"))


@pytest.fixture(scope="session")
def bank_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    for seed, name in enumerate(BANK_NAMES):
        simulate(2000 + 500 * seed, seed=seed, prevalence=0.2).write(directory / f"{name}.parquet")
    return {name: directory / f"{name}.parquet" for name in BANK_NAMES}


class FakeClock:
    """A clock that advances only in `sleep`."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        assert seconds >= 0
        self.now += seconds


class InProcessConsortium:
    """Three banks and a coordinator with real directories, keys and wire format, connected by function calls.

    `intercept(name, request, deliver)` may drop, change or break a request. `sent` holds every released payload.
    """

    def __init__(self, path, files, *, seed=None, plan=None, template=None, names=BANK_NAMES, **options):
        self.clock, self.preload, self.names = FakeClock(), True, names
        self.path, self.files, self.plan = path, dict(files), SETTINGS | (plan or {})
        if template is None:
            self.init_result = init(
                path / "consortium", names, port=find_free_port(), with_keys=True, config=self.plan, **options
            )
        else:
            shutil.copytree(template, path / "consortium")
        self.coordinator = CoordinatorDirectory(path / "consortium" / "coordinator")
        self.config, self.keys = self.coordinator.config, self.coordinator.keys
        self.intercept = lambda name, request, deliver: deliver()
        self.sent, self._services, self._stacks = [], {}, {}
        if seed is not None:
            for name in names:
                self.set_policy(name, seed=seed)

    def get_directory(self, name):
        return BankDirectory(self.path / "consortium" / "banks" / name)

    def set_policy(self, name, **values):
        path = self.get_directory(name).policy_file
        other_lines = [line for line in path.read_text().splitlines() if line.split(" ")[0] not in values]
        path.write_text("\n".join([*other_lines, *(f"{key} = {value!r}" for key, value in values.items())]))
        self.stop_bank(name)

    def get_service(self, name):
        if name not in self._services:
            self._stacks[name] = ExitStack()
            service = self.get_directory(name).open_service(self.files[name], preload=self.preload, clock=self.clock)
            self._services[name] = self._stacks[name].enter_context(service)
        return self._services[name]

    def stop_bank(self, name):
        """Discard the bank's in-memory state."""
        if self._services.pop(name, None):
            self._stacks.pop(name).close()

    def read_ledger(self, name):
        return parse_ledger(self.get_directory(name).ledger.read_text(), source=name)

    def deliver_request(self, name, encoded_request):
        service = self.get_service(name)
        try:
            with convert_errors_to_codes():
                envelope, request = decode_request(encoded_request)
                response = service.handle_request(envelope, request)
        except ProtocolError as error:
            return error.code
        if response.payload is not None:
            self.sent.append((name, envelope.run, response.payload))
        return encode_response(response)

    def create_envelope(self, run=RUN_ID, **settings):
        settings = self.config.settings.model_dump(mode="json") | settings
        return Envelope(run=run, agreement=self.config.digest, settings=settings)

    def send_request(self, name, request, **options):
        return self.deliver_request(name, encode_request(self.create_envelope(**options), request))

    def run_stages(self, requests, last_stage=SumStage.REVEAL):
        """Relay honestly up to `last_stage`. Return that stage's messages or error codes, by bank name."""
        step, results = next(iter(requests.values())).step, {}
        for stage in list(SumStage)[: last_stage + 1]:
            received = {name: messages for name, messages in results.items() if not isinstance(messages, ErrorCode)}
            results = {}
            for name in requests if stage is SumStage.ADVERTISE else received:
                key = {SumStage.MASK: name, SumStage.SHARE: None}.get(stage, "signature")
                messages = {sender: sent[key or sender] for sender, sent in received.items() if (key or sender) in sent}
                content = self.send_request(name, SumRequest(step, stage, messages, None if stage else requests[name]))
                results[name] = content if isinstance(content, ErrorCode) else decode_response(content).messages
        return results

    def send_requests(self, encoded_requests, timeout):
        def send_one(name, encoded_request):
            return (
                self.intercept(
                    name, decode_request(encoded_request)[1], lambda: self.deliver_request(name, encoded_request)
                )
                or ErrorCode.ABSENT
            )

        return {name: send_one(name, encoded_request) for name, encoded_request in encoded_requests.items()}

    def train_model(self, out="run", *, resume=False, seed=7, channel=None, warm_start=None):
        initial = warm_start and load_warm_start(warm_start)
        run = RunDirectory(self.path / out)
        state = prepare_run_state(self.coordinator, run, resume=resume, seed=seed, initial=initial)
        keys, journal = self.coordinator.read_signing_keys(), run.get_response_directory("journal")
        banks = select_transport_type(self.config)(
            self.config,
            keys,
            channel or self,
            timeout=5 if channel else 0.1,
            run_id=state.run,
            journal_directory=journal,
            is_warm_start=initial is not None,
        )
        return coordinate_run(banks, run, state, resume=resume, progress=lambda message: None, initial=initial)

    def simulate_run(self, seed):
        """The model that one process trains, when every bank and the server use this seed."""
        tables = {
            name: read_table(file, schema=self.config.table).sort_by_account() for name, file in self.files.items()
        }
        settings = TrainingSettings(**self.plan, seed=seed)
        return train_federation(tables, settings, key=new_key(seed)).detector

    def assert_payloads_are_charged(self):
        ledgers = {name: self.read_ledger(name) for name in self.names}
        for name, run, payload in self.sent:
            assert sha256(payload.tobytes()).hexdigest() in {
                charge.digest for charge in ledgers[name].charges[run].values()
            }


@pytest.fixture
def create_consortium(tmp_path, bank_files):
    """A factory of consortia. On teardown, every released payload must be on its bank's ledger."""
    consortia = []

    def create_with_options(files=bank_files, **options):
        consortia.append(InProcessConsortium(tmp_path / str(len(consortia)), files, **options))
        return consortia[-1]

    yield create_with_options
    for consortium in consortia:
        for name in consortium.names:
            consortium.stop_bank(name)
        if consortium.sent:
            consortium.assert_payloads_are_charged()


@pytest.fixture
def round_request():
    """A valid request for the first round of the tests' plan."""
    encoding = Encoding(np.array([2]), np.array([[0], [0.1], [100], [0], [1]], dtype=np.float32))
    return TrainRequest(0, np.full(13, 0.1), encoding, 1.0, (0.1, 0.2), 300.0, 0.1)


@pytest.fixture
def create_grid(monkeypatch):
    """Flower's real messages, carried by function calls. Takes each node's ClientApp, or a function like one."""
    pytest.importorskip("flwr")
    from flwr.app import Context, RecordDict
    from flwr.common.serde import message_from_proto, message_to_proto
    from flwr.supercore.task_identity import TaskIdentity

    from dpxfin.deployment.flower import channel

    for name in ("task_id", "run_id", "node_id"):
        setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(channel, "_POLL_INTERVAL", 0)

    class InProcessGrid:
        def __init__(self, handlers):
            self.handlers, self.responses, self.seen = handlers, {}, []
            self.contexts = {node: Context(0, node, {}, RecordDict(), {}) for node in handlers}

        def get_node_ids(self):
            return list(self.handlers)

        def push_messages(self, messages):
            ids = []
            for message in messages:
                node = message.metadata.dst_node_id
                ids.append(message.object_id)
                proto = message_to_proto(message)
                proto.metadata.message_id = ids[-1]
                self.responses[ids[-1]] = self.handlers[node](message_from_proto(proto), self.contexts[node])
                self.seen.append(deepcopy(self.responses[ids[-1]]))
            return ids

        def pull_messages(self, message_ids):
            return [self.responses.pop(message_id) for message_id in message_ids]

        def send_and_receive(self, messages, *, timeout=None):
            return self.pull_messages(self.push_messages(messages))

    return InProcessGrid
