"""Privacy accounting: events, the accountants that turn them into ε, calibration, filters and the ledger."""

from dpxfin.accounting.bounds import Bound, best_attack_tpr, dpsgd_epsilon, epsilon_of
from dpxfin.accounting.calibration import calibrate_noise
from dpxfin.accounting.checkpoints import list_ledgers
from dpxfin.accounting.composition import advanced_epsilon, basic_epsilon, zcdp_epsilon
from dpxfin.accounting.default_ledger import RunningTotal, read_running_total, record_run
from dpxfin.accounting.entries import BudgetExceeded, LedgerDamagedError, LedgerError, LedgerState, parse_ledger
from dpxfin.accounting.events import Approximate, DiscreteGaussian, Event, Gaussian, Laplace, PoissonGaussian, Pure
from dpxfin.accounting.filters import GdpFilter, RdpFilter
from dpxfin.accounting.gaussian import gaussian_delta, gaussian_epsilon, gaussian_noise_std
from dpxfin.accounting.independent import CrossCheck, cross_check
from dpxfin.accounting.ledger import Ledger
from dpxfin.accounting.pld import pld_epsilon
from dpxfin.accounting.rdp import rdp_curve, rdp_epsilon
from dpxfin.accounting.recovery import RecoveryResult, recover_ledger
from dpxfin.accounting.reservations import Reservation, list_collusion_events
from dpxfin.accounting.totals import PrivacyTotal, compose_collusion_epsilon, compose_runs

__all__ = [
    "Approximate",
    "Bound",
    "BudgetExceeded",
    "CrossCheck",
    "DiscreteGaussian",
    "Event",
    "Gaussian",
    "GdpFilter",
    "Laplace",
    "Ledger",
    "LedgerDamagedError",
    "LedgerError",
    "LedgerState",
    "PoissonGaussian",
    "PrivacyTotal",
    "Pure",
    "RdpFilter",
    "RecoveryResult",
    "Reservation",
    "RunningTotal",
    "advanced_epsilon",
    "basic_epsilon",
    "best_attack_tpr",
    "calibrate_noise",
    "compose_collusion_epsilon",
    "compose_runs",
    "cross_check",
    "dpsgd_epsilon",
    "epsilon_of",
    "gaussian_delta",
    "gaussian_epsilon",
    "gaussian_noise_std",
    "list_collusion_events",
    "list_ledgers",
    "parse_ledger",
    "pld_epsilon",
    "rdp_curve",
    "rdp_epsilon",
    "read_running_total",
    "record_run",
    "recover_ledger",
    "zcdp_epsilon",
]
