"""Response times and error codes, measured on a fake clock that the bank's work advances."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from dpxfin.api.deployment import directories
from dpxfin.deployment import timer
from dpxfin.deployment.deadlines import UNKNOWN_SIZE_SECONDS, TimeBudgets
from dpxfin.deployment.protocol import (
    CloseRequest,
    ErrorCode,
    HandshakeRequest,
    OfferRequest,
    decode_response,
)
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import CountRequest, HistogramRequest
from dpxfin.federation.responses import ResponseStore
from dpxfin.models.sgd import cpu_kernel
from dpxfin.spec import verifies

RUN_ID = "0123456789abcdef"


@pytest.fixture
def simulate_work(monkeypatch):
    """Returns a function that makes reading the file and each response take `seconds`, and then raise `error`."""
    respond, read_chunks = Bank._compute_response, directories.read_training_chunks

    def patch_bank(consortium, seconds, error=None):
        def respond_slowly(bank, request):
            if bank.response_store.run != "warm-up":
                consortium.clock.sleep(seconds)
                if error is not None and not isinstance(request, CountRequest):
                    raise error
            return respond(bank, request)

        def read_slowly(*arguments, **options):
            consortium.clock.sleep(seconds)
            return read_chunks(*arguments, **options)

        monkeypatch.setattr(Bank, "_compute_response", respond_slowly)
        monkeypatch.setattr(directories, "read_training_chunks", read_slowly)

    return patch_bank


def time_request(consortium, request, **options):
    """Return the seconds until the response, including any start of the bank, and the error code if there is one."""
    start_time = consortium.clock.now
    response = consortium.send_request("north", request, **options)
    return round(consortium.clock.now - start_time, 9), None if isinstance(response, bytes) else response


def start_bank(create_consortium, **options):
    """Return a consortium whose bank is running. Its seed makes the noised counts equal between consortia."""
    consortium = create_consortium(seed=3, **options)
    consortium.get_service("north")
    return consortium


def record_timeline(consortium, round_request):
    """Time every kind of request, in an order that no honest coordinator uses."""
    histogram_count = consortium.get_service("north").plan.histogram_counts[0]
    histogram_request = HistogramRequest(0, dict.fromkeys(range(histogram_count), np.zeros(1)))
    requests = [HandshakeRequest(), OfferRequest(), round_request, round_request, CountRequest(), histogram_request]
    requests += [replace(round_request, round=1, learning_rate=-1.0), CloseRequest("")]
    timeline = [time_request(consortium, request) for request in requests]
    consortium.stop_bank("north")
    timeline.append(time_request(consortium, HandshakeRequest()))
    timeline.append(time_request(consortium, replace(round_request, round=2)))
    return [*timeline, time_request(consortium, CountRequest(), run="f" * 16)]


@verifies("DEP-8")
@pytest.mark.parametrize("unit", ["transaction", "account"])
@pytest.mark.parametrize("preload", [True, False], ids=["deploy bank", "bank_app"])
def test_response_times_do_not_depend_on_computation_time(
    create_consortium, simulate_work, round_request, unit, preload
):
    timelines = []
    for seconds in (0.0, 0.2):
        consortium = create_consortium(seed=3, plan={"unit": unit})
        consortium.preload = preload
        simulate_work(consortium, seconds)
        timelines.append(record_timeline(consortium, round_request))
    assert timelines[0] == timelines[1]
    assert [code for _, code in timelines[0] if code] == [ErrorCode.OUTSIDE_PLAN]


@verifies("DEP-8")
def test_timeline_reveals_computation_time_without_timer(create_consortium, simulate_work, round_request, monkeypatch):
    """The control of the test above."""
    monkeypatch.setattr(timer.ResponseTimer, "delay_response", lambda *_: nullcontext())
    timelines = []
    for seconds in (0.0, 0.2):
        consortium = start_bank(create_consortium)
        simulate_work(consortium, seconds)
        timelines.append(record_timeline(consortium, round_request))
    assert timelines[0] != timelines[1]


@verifies("DEP-8")
def test_deadlines_depend_on_rows_only_through_noised_counts(create_consortium, round_request, monkeypatch):
    monkeypatch.setattr(BankRows, "count_classes", lambda _: np.array([3000, 700]))
    timelines = []
    for file_name in ("north", "west"):  # 2,000 and 3,000 different rows
        consortium = create_consortium(seed=3)
        consortium.files["north"] = consortium.files[file_name]
        timelines.append(record_timeline(consortium, round_request))
    assert timelines[0] == timelines[1]


@verifies("DEP-8")
def test_skipped_count_query_is_charged_and_determines_deadline(create_consortium, round_request):
    consortium = create_consortium()
    service = consortium.get_service("north")
    seconds, _ = time_request(consortium, round_request)
    assert list(consortium.read_ledger("north").charges[RUN_ID]) == ["counts", "round-1"]
    counts = decode_response(consortium.send_request("north", CountRequest())).payload
    budgets = TimeBudgets(consortium.config, counts, service.plan.count_noise)
    assert seconds == pytest.approx(budgets.query_seconds + budgets.compute_budget(round_request))


@verifies("DEP-8")
def test_budget_follows_sample_rates_and_ignores_expected_batch_size(create_consortium, round_request):
    budgets = TimeBudgets(create_consortium().config, np.array([1e7, 1e4]), 40.0)
    budget = budgets.compute_budget(round_request)
    assert budgets.compute_budget(replace(round_request, expected_batch_size=1e-6)) == budget
    assert budgets.compute_budget(replace(round_request, sample_rates=(0.2, 0.2))) > 1.5 * budget


@verifies("DEP-8")
@pytest.mark.parametrize("row_count", [0, 10, 10_000, 10**7])
def test_sampled_row_bound_holds_at_extreme_count_noise(create_consortium, row_count):
    budgets = TimeBudgets(create_consortium().config, np.array([row_count - 400.0, -400.0]), 40.0)
    assert budgets.count_bounds[0] >= row_count
    assert stats.binom.sf(budgets._bound_sampled_rows((0.2, 0.2), 5), 5 * row_count, 0.2) < np.exp(-50)


@verifies("DEP-8")
def test_boosting_budget_covers_every_cache_miss(create_consortium):
    consortium, requests = create_consortium(plan={"model": "trees"}), []

    def record_request(name, request, deliver):
        if name == "north" and request.step.startswith("round"):
            requests.append(request)
        return deliver()

    consortium.intercept = record_request
    consortium.train_model()
    budgets, (_, previous, request) = TimeBudgets(consortium.config, np.array([1e6, 1e4]), 40.0), requests
    cold_budget, warm_budget = budgets.compute_budget(request), budgets.compute_budget(request, previous)
    other_forest = replace(previous, parameters=previous.parameters + 1)
    assert warm_budget < budgets.compute_budget(request, other_forest) < cold_budget
    assert budgets.compute_budget(request, replace(previous, sample_rates=(0.5, 0.5))) == cold_budget


@verifies("DEP-8")
def test_masked_response_is_delayed_like_any_round(create_consortium, simulate_work, round_request):
    durations = []
    for seconds in (0.0, 0.2):
        consortium = start_bank(create_consortium, secure_aggregation=True, plan={"method": "dp-fedavg"})
        for name in consortium.names:  # the banks share one clock, so none may read its file during the sum
            consortium.get_service(name)
        simulate_work(consortium, seconds)
        consortium.run_stages(dict.fromkeys(consortium.names, round_request))
        durations.append(consortium.clock.now)
    assert durations[0] == pytest.approx(durations[1]) and durations[0] > 0.4


@verifies("DEP-8")
@pytest.mark.parametrize("unit", ["transaction", "account"])
def test_warm_up_compiles_kernel_before_first_request(create_consortium, round_request, monkeypatch, unit):
    kernel, signatures = cpu_kernel.accumulate_gradients, []

    def record_signature(*arguments):
        signatures.append(tuple(map(kernel.typeof_pyval, arguments)))
        kernel(*arguments)

    monkeypatch.setattr(cpu_kernel, "accumulate_gradients", record_signature)
    consortium = start_bank(create_consortium, plan={"unit": unit})
    warm_signatures = set(signatures)
    signatures.clear()
    consortium.send_request("north", round_request)
    monkeypatch.setattr("dpxfin.models.sgd.batches.MAX_ENCODED_FLOAT_COUNT", 0)
    encoding = replace(round_request.encoding, sources=np.array([1]))
    consortium.send_request("north", replace(round_request, round=1, encoding=encoding))
    assert signatures and set(signatures) <= warm_signatures


@verifies("DEP-9")
def test_overrun_doubles_deadlines_across_restarts(create_consortium, simulate_work, round_request, caplog):
    consortium = start_bank(create_consortium, plan={"rounds": 5})
    consortium.send_request("north", replace(round_request, round=3))  # the first round also reads every row
    deadline, _ = time_request(consortium, round_request)
    simulate_work(consortium, 2.5 * deadline)
    assert time_request(consortium, replace(round_request, round=1)) == (pytest.approx(4 * deadline), None)
    assert "deadline_scale" in caplog.text
    simulate_work(consortium, 0)
    consortium.stop_bank("north")
    time_request(consortium, replace(round_request, round=4))  # restarts the bank and reopens the run
    assert time_request(consortium, replace(round_request, round=2)) == (pytest.approx(4 * deadline), None)


@verifies("DEP-9")
def test_failure_is_reported_at_deadline_and_halts_bank(create_consortium, simulate_work, round_request, caplog):
    consortium = start_bank(create_consortium, plan={"rounds": 5})
    consortium.send_request("north", replace(round_request, round=3))  # the first round also reads every row
    deadline, _ = time_request(consortium, round_request)
    simulate_work(consortium, 0.1, MemoryError("account 8000EBD30"))
    assert time_request(consortium, replace(round_request, round=1)) == (deadline, ErrorCode.FAILED)
    assert "8000EBD30" in caplog.text

    simulate_work(consortium, 0.1)
    for request, run_id in [
        (replace(round_request, round=2), RUN_ID),
        (CountRequest(), "f" * 16),
        (OfferRequest(), RUN_ID),
    ]:
        assert time_request(consortium, request, run=run_id) == (0, ErrorCode.FAILED)
    consortium.stop_bank("north")
    with pytest.raises(ValueError, match="halted"):
        consortium.get_service("north")
    (consortium.get_directory("north").path / timer.HALT_FILE).unlink()
    assert time_request(consortium, replace(round_request, round=1))[1] is None


@verifies("DEP-9")
@pytest.mark.parametrize("has_counts", [False, True])
def test_storage_error_is_reported_at_deadline(
    create_consortium, simulate_work, round_request, monkeypatch, has_counts
):
    def fail_to_store(*_):
        raise OSError("No space left on device")

    results = []
    for seconds in (0.0, 0.2):
        consortium = start_bank(create_consortium)
        if has_counts:
            consortium.send_request("north", CountRequest())
        simulate_work(consortium, seconds)
        with monkeypatch.context() as patch:
            patch.setattr(ResponseStore, "release_response", fail_to_store)
            results.append(time_request(consortium, round_request))
    assert results[0] == results[1] and results[0][1] is ErrorCode.STORAGE
    assert (results[0][0] == UNKNOWN_SIZE_SECONDS) != has_counts


def test_deadline_scale_multiplies_deadlines(create_consortium, round_request):
    durations = []
    for deadline_scale in (1.0, 3.0):
        consortium = create_consortium(seed=3)
        consortium.set_policy("north", deadline_scale=deadline_scale)
        durations.append(time_request(consortium, round_request)[0])
    assert durations[1] == pytest.approx(3 * durations[0])


@pytest.mark.parametrize("content", [b"", b"-1", b"1e9", b"\xff"])
def test_timer_rejects_invalid_overrun_count(tmp_path, content):
    (tmp_path / timer.OVERRUNS_FILE).write_bytes(content)
    with pytest.raises(ValueError, match="deadline-overruns must hold an integer"):
        timer.ResponseTimer(tmp_path, 1.0)
