"""The earlier runs from which a warm-started model descends, and the total for a unit that is in all of them."""

from collections.abc import Sequence

from dpxfin.accounting import Reservation, compose_collusion_epsilon, compose_runs
from dpxfin.releases.statement import BankStatement, EarlierRun, LineageStatement, PrivacyStatement
from dpxfin.spec import implements


def list_lineage_runs(statement: PrivacyStatement) -> tuple[EarlierRun, ...]:
    """Return the runs that trained the model of `statement`, oldest first. The last is its own."""
    own_run = EarlierRun(
        run=statement.run,
        model_sha256=statement.model_sha256,
        guarantee=statement.guarantee,
        predates_integer_noise=statement.predates_integer_noise,
        min_honest_banks=statement.min_honest_banks,
        banks=statement.banks,
    )
    return (*(statement.lineage.runs if statement.lineage else ()), own_run)


def create_reservation(run: EarlierRun, bank: BankStatement, unit: str) -> Reservation:
    """Return the ledger entry that `bank` states for `run`, which protects one `unit`.

    Raises:
        ValueError: The statement contradicts itself.
    """
    return Reservation(
        run.run,
        unit,
        run.guarantee,
        bank.epsilon,
        bank.delta,
        bank.events,
        min_honest_banks=run.min_honest_banks,
        collusion_epsilon=bank.collusion_epsilon,
    )


@implements("WRM-2")
def compose_lineage(earlier_runs: Sequence[EarlierRun], reservations: Sequence[Reservation]) -> LineageStatement:
    """Compose a run with the runs that trained its initial model.

    Args:
        earlier_runs: The earlier runs, oldest first.
        reservations: Each bank's reservation for the new run.

    Returns:
        The lineage. Each run counts at its highest cost at any bank.

    Raises:
        ValueError: An earlier run's statement contradicts itself.
    """
    runs = [[create_reservation(run, bank, reservations[0].unit) for bank in run.banks] for run in earlier_runs]
    # Runs with one seed share an id, so they are keyed by position.
    ledgers = [{str(index): entry} for index, run in enumerate([*runs, reservations]) for entry in dict.fromkeys(run)]
    _, epsilon, delta = compose_runs(ledgers)
    collusion_epsilon = compose_collusion_epsilon(ledgers)
    return LineageStatement(runs=tuple(earlier_runs), epsilon=epsilon, delta=delta, collusion_epsilon=collusion_epsilon)
