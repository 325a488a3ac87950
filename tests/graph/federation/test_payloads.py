import numpy as np
import pytest
import torch

from dpxfin.accounting import BudgetExceeded, Ledger, epsilon_of, parse_ledger
from dpxfin.graph.data import Snapshots, assign_silos, split_into_silos
from dpxfin.graph.data.reading import append_pair_history
from dpxfin.graph.federation import GraphFederation, GraphSettings, train_model
from dpxfin.graph.federation.exchange import release_cumulative_degrees
from dpxfin.graph.federation.payloads import COUNT_SENSITIVITY, PayloadProtector, build_state_event, plan_protection
from dpxfin.spec import verifies
from dpxfin.validation.statistics import auprc

SPLIT = Snapshots(72, 96)
STATES = GraphSettings(
    backbone="gin", interface="eobi", state_noise=0.5, width=8, silos=3, rounds=3, validate_every=2, seed=0
)
COUNTS = GraphSettings(
    backbone="gin", interface="observable+degree", count_epsilon=0.5, width=8, silos=3, rounds=3, seed=0
)


def build_protector(settings):
    return PayloadProtector(Ledger(None, "silo-1"), plan_protection(settings, state_release_count=1), settings)


def remove_edge(graph, edge):
    return graph.select_edges(np.arange(len(graph)) != edge)


@verifies("XBK-11")
@pytest.mark.parametrize(("noise", "epsilon"), [(0.125, 195.4), (0.075, 468.4)])
def test_state_event_reproduces_published_epsilon(noise, epsilon):
    assert epsilon_of([build_state_event(noise)], delta=1e-5).epsilon == pytest.approx(epsilon, abs=0.05)


@verifies("XBK-11", "XBK-12")
def test_payloads_get_accounted_noise():
    """With 40,000 draws, 4% is at least seven standard errors: under 1e-11 of runs fail. Half the scale is rejected."""
    states = build_protector(STATES).release_states(np.tile(np.float32([60, 80]), (20_000, 1)))
    np.testing.assert_allclose(states.mean(axis=0), [1.8, 2.4], atol=0.08)
    counts = build_protector(COUNTS).release_increments(np.zeros((20_000, 2), dtype=np.int64))
    for measured, accounted in (((states - [1.8, 2.4]).std(), 0.5 * 3), (np.abs(counts).mean(), 2 / 0.5)):
        assert measured == pytest.approx(accounted, rel=0.04)
        assert measured != pytest.approx(accounted / 2, rel=0.04)


@verifies("XBK-11")
@pytest.mark.parametrize(("reverse", "history", "rows"), [(False, False, 1), (True, False, 2), (False, True, 2)])
def test_added_payment_changes_accounted_number_of_states(make_graph, reverse, history, rows):
    settings = STATES.model_copy(update={"reverse": reverse, "pair_history": history})

    def compute_states(graph):
        graph = append_pair_history(graph) if history else graph
        torch.manual_seed(0)
        pooled = GraphFederation(split_into_silos(graph, assign_silos(graph, 1)), Snapshots(np.inf, np.inf), settings)
        return pooled.get_views(0)[0].compute_first_states(pooled.network, np.arange(graph.account_count))

    graph = make_graph(accounts=8)
    changed_row_counts = [
        int(((compute_states(graph) - compute_states(remove_edge(graph, edge))).abs() > 1e-5).any(dim=1).sum())
        for edge in range(12)
    ]
    assert max(changed_row_counts) == rows
    assert plan_protection(settings, 7).event == build_state_event(0.5, changed_row_count=rows, release_count=7)


@verifies("XBK-12")
def test_added_payment_changes_increments_by_two_and_snapshots_by_six(make_graph):
    def release_degrees(graph):
        table = np.zeros((graph.account_count, 3, 2))
        for silo in split_into_silos(graph, assign_silos(graph, 3)):
            table[silo.accounts] += release_cumulative_degrees(silo, SPLIT.find_bounds(silo.times), None)
        return table

    graph = make_graph()
    changes = np.array(
        [release_degrees(graph) - release_degrees(remove_edge(graph, edge)) for edge in range(0, 120, 7)]
    )
    assert (np.abs(np.diff(changes, axis=2, prepend=0)).sum(axis=(1, 2, 3)) == COUNT_SENSITIVITY).all()
    assert changes.sum(axis=(1, 2, 3)).max() == 6


@pytest.mark.parametrize(("settings", "releases"), [(STATES, 3 + 2 + 1), (COUNTS, 1)])
def test_ledger_charges_every_release_without_run_guarantee(make_graph, settings, releases, tmp_path):
    result = train_model(make_graph(), SPLIT, settings, auprc, ledger_directory=tmp_path)
    assert result.protection.event.count == releases
    assert not result.protection.secret_randomness
    assert len(result.ledgers) == 3
    for silo in result.ledgers:
        state = parse_ledger((tmp_path / f"{silo}.jsonl").read_text(), source=silo)
        ((run, reservation),) = state.reservations.items()
        assert (reservation.guarantee, reservation.epsilon) == (False, result.protection.epsilon)
        assert len(state.charges[run]) == releases
    unprotected = settings.model_copy(update={"state_noise": None, "count_epsilon": None})
    assert not np.allclose(train_model(make_graph(), SPLIT, unprotected, auprc).test_scores, result.test_scores)


def test_protector_rejects_unplanned_release_and_draws_fresh_noise():
    zeros, secret = np.zeros((2, 8), np.float32), STATES.model_copy(update={"seed": None})
    first, second = build_protector(secret), build_protector(secret)
    assert (first.release_states(zeros) != second.release_states(zeros)).all()
    with pytest.raises(BudgetExceeded):
        first.release_states(zeros)


def test_protector_rejects_unresolvable_sensitivity_without_charge():
    settings, ledger = STATES.model_copy(update={"state_noise": 1e9}), Ledger(None, "silo-1")
    protector = PayloadProtector(ledger, plan_protection(STATES, state_release_count=1), settings)
    reserved = ledger.text()
    with pytest.raises(ValueError, match="noise_std / sensitivity"):
        protector.release_states(np.zeros((2, 8), np.float32))
    assert ledger.text() == reserved
