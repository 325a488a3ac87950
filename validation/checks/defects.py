"""The planted defects, each with the check that must detect it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from unittest.mock import patch

import numpy as np

from dpxfin import mechanisms
from dpxfin.accounting import Ledger, ledger, reservations
from dpxfin.deployment.policy import PolicyLedger
from dpxfin.federation import bank
from dpxfin.federation.aggregation import robust
from dpxfin.federation.plan import Plan
from dpxfin.federation.round_mechanisms import LeafSumPerturbation, RoundMechanism
from dpxfin.graph.federation import payloads
from dpxfin.mechanisms import noise_source
from dpxfin.mechanisms.masking import SumContext
from dpxfin.models.trees import sums
from dpxfin.validation.checks import faults
from dpxfin.validation.checks.recording import wrap_attribute
from dpxfin.validation.checks.shared_noise import COALITIONS, MIN_HONEST_BANKS


@dataclass(frozen=True)
class Defect:
    """A fault that is patched into the shipped code.

    Attributes:
        name: Its id.
        title: Its description in a report.
        check: The id of the check that must fail with it.
        plant: Returns the context in which the fault is active, for the whole process.
    """

    name: str
    title: str
    check: str
    plant: Callable[[], faults.Patch]


DEFECTS = (
    Defect(
        "noise-over-batch",
        "Noise divided by the batch size",
        "audits.training_step.logistic",
        faults.divide_noise_by_batch_size,
    ),
    Defect(
        "clipped-mean",
        "The batch's mean gradient is clipped, not each row's",
        "audits.training_step.mlp",
        partial(faults.replace_clipping, faults.clip_mean),
    ),
    Defect(
        "free-bias",
        "The biases are not clipped",
        "oracles.opacus",
        partial(faults.replace_clipping, faults.skip_bias_clipping),
    ),
    Defect(
        "l2-with-laplace",
        "L2 clipping with Laplace noise",
        "audits.laplace_mechanism",
        lambda: patch.object(mechanisms, "clip_l1", mechanisms.clip_l2),
    ),
    Defect(
        "overlong-pairs",
        "A row adds √2 to a leaf whose sensitivity is 1",
        "audits.trees.transaction",
        lambda: wrap_attribute(sums, "tabulate_row_contributions", lambda original: math.sqrt(2) * original()),
    ),
    Defect(
        "reused-leaf-noise",
        "The same leaf noise in every round",
        "releases.trees.transaction",
        partial(faults.reuse_generator, "round"),
    ),
    Defect(
        "uncharged-leaves", "Leaf sums that are never charged", "releases.trees.transaction", faults.skip_round_charges
    ),
    Defect(
        "unchecked-boost",
        "A bank grows trees beyond its plan",
        "conduct.trees.refusals",
        lambda: patch.object(LeafSumPerturbation, "validate_request", lambda *_: None),
    ),
    Defect("other-account", "A feature that reads other accounts", "replay.accounts", faults.read_other_accounts),
    Defect(
        "rows-apart", "An account's rows clipped one by one", "audits.accounts", faults.clip_account_rows_separately
    ),
    Defect("other-customer", "A feature that reads other customers", "replay.customers", faults.read_other_customers),
    Defect(
        "directions-apart",
        "A customer's incoming and outgoing rows are clipped separately",
        "audits.customers",
        partial(faults.split_customers, attrgetter("is_outgoing")),
    ),
    Defect(
        "accounts-apart",
        "Each of a customer's accounts is a separate unit",
        "audits.customers",
        partial(faults.split_customers, attrgetter("accounts")),
    ),
    Defect(
        "unclipped-leaves",
        "A customer's leaf sums are bounded row by row",
        "audits.trees.customer",
        faults.skip_leaf_sum_clipping,
    ),
    Defect(
        "uncapped-calibration",
        "A customer's calibration sums are capped row by row",
        "replay.customers",
        faults.skip_calibration_cap,
    ),
    Defect(
        "calibration-sensitivity",
        "The calibration query's noise is scaled for one sum, not two",
        "releases.mlp.transaction.gradients",
        lambda: patch.object(Plan, "calibration_noise_std", property(attrgetter("calibration_noise_multiplier"))),
    ),
    Defect(
        "reused-noise",
        "The same noise in every round, from distinct generators",
        "releases.mlp.transaction.gradients",
        partial(faults.transform_grid_noise, lambda noise, std: np.random.default_rng(0).normal(0, std, len(noise))),
    ),
    Defect("fitted-scaler", "A scaler fitted on the private rows", "replay.amlworld.gradients", faults.fit_scaler),
    Defect(
        "exact-batch-size",
        "An expected batch size from the exact row count",
        "replay.table.gradients",
        partial(
            faults.modify_sgd_settings,
            lambda settings, rows: replace(settings, expected_batch_size=len(rows.labels) * max(settings.sample_rates)),
        ),
    ),
    Defect("higher-rate", "A sampling rate 10% above the one accounted", "conduct.sampling", faults.raise_sample_rate),
    Defect(
        "accountant-reset",
        "An accountant that restarts each round",
        "releases.logistic.transaction.gradients",
        faults.reset_accountant,
    ),
    Defect(
        "factor-twice",
        "The top tier's factor is applied on top of the minimum noise",
        "audits.federation",
        lambda: wrap_attribute(
            RoundMechanism,
            "compute_noise_multiplier",
            lambda original, mechanism, factor: factor * original(mechanism, factor),
        ),
    ),
    Defect(
        "floor-ignored",
        "A bank accepts a noise factor below its minimum",
        "conduct.refusals",
        lambda: wrap_attribute(
            RoundMechanism,
            "validate_request",
            lambda original, mechanism, request, state: original(mechanism, replace(request, noise_factor=1.0), state),
        ),
    ),
    Defect(
        "swapped-tiers",
        "Top and bottom tiers swapped",
        "server.reputation",
        partial(faults.replace_tiers, (0.2, 0.5, 1), (50, 70)),
    ),
    Defect(
        "wrong-percentile",
        "The top tier starts at the 75th percentile, not the 70th",
        "server.reputation",
        partial(faults.replace_tiers, (1, 0.5, 0.2), (50, 75)),
    ),
    Defect(
        "fixed-size-batches",
        "Batches of a fixed size, accounted as Poisson",
        "conduct.sampling",
        faults.sample_fixed_size_batches,
    ),
    Defect(
        "update-sensitivity",
        "An update's sensitivity taken as the clip norm, not twice it",
        "releases.logistic.transaction.update",
        faults.halve_update_sensitivity,
    ),
    Defect(
        "narrow-noise",
        "DP-SGD's noise is 5% too small",
        "samplers.dpsgd.fit",
        partial(faults.transform_grid_noise, lambda noise, std: 0.95 * noise),
    ),
    Defect(
        "cut-tail",
        "DP-SGD's noise never exceeds four standard deviations",
        "samplers.dpsgd.reaches_tail",
        partial(faults.transform_grid_noise, lambda noise, std: noise.clip(-4 * std, 4 * std)),
    ),
    Defect(
        "fixed-key",
        "A run without a seed uses a fixed key",
        "conduct.secret_key",
        lambda: wrap_attribute(bank, "new_key", lambda original, seed: original(seed or 0)),
    ),
    Defect(
        "long-steps",
        "The learning rate is 0.1% too high",
        "lockstep.mlp.float32",
        partial(
            faults.modify_sgd_settings,
            lambda settings, rows: replace(settings, learning_rate=1.001 * settings.learning_rate),
        ),
    ),
    Defect(
        "wide-noise",
        "DP-SGD's noise is twice as large as planned, which shared randomness cannot detect",
        "equivalence.logistic.dpxfin.gradients.sgd",
        partial(faults.transform_grid_noise, lambda noise, std: 2 * noise),
    ),
    Defect(
        "halved-cohort-noise",
        "The cohort explanation's noise is halved",
        "releases.cohort",
        partial(faults.scale_noise, "gaussian_mechanism", 0.5),
    ),
    Defect(
        "shared-histogram-stream",
        "All histogram stages share one noise stream",
        "releases.logistic.transaction.gradients",
        partial(faults.reuse_generator, "survey"),
    ),
    Defect(
        "leaked-row-count",
        "The exact row count is added to each response's low-order bits",
        "releases.mlp.account.update",
        faults.add_row_count_to_responses,
    ),
    Defect(
        "position-dependent-sum",
        "A sum depends on the added unit's position in the batch",
        "replay.table.gradients.hostile",
        faults.make_sums_depend_on_position,
    ),
    Defect(
        "float-noise", "DP-SGD's noise is added in floating point", "audits.low_order_bits", faults.add_noise_in_float32
    ),
    Defect(
        "limit-ignored",
        "The ledger's lifetime limit is ignored",
        "ledger.lifetime_limit",
        lambda: wrap_attribute(Ledger, "reserve", lambda original, *args, limit=None: original(*args)),
    ),
    Defect(
        "policy-limit-ignored",
        "A deployed bank's policy does not pass its lifetime limit to the ledger",
        "ledger.policy_limit",
        lambda: patch.object(PolicyLedger, "reserve", Ledger.reserve),
    ),
    Defect(
        "halved-degree-noise",
        "The noise on a graph silo's degrees is halved",
        "releases.graph.counts",
        lambda: wrap_attribute(
            noise_source,
            "laplace_mechanism",
            lambda original, values, *, epsilon, **options: original(values, epsilon=2 * epsilon, **options),
        ),
    ),
    Defect(
        "state-sensitivity",
        "A graph silo's states are charged as if a payment changed one of them, not two",
        "releases.graph.states",
        lambda: patch.object(payloads, "_count_changed_states", lambda _: 1),
    ),
    Defect(
        "share-by-deviation",
        "The noise's standard deviation is divided by H, in place of its variance",
        "audits.shared_noise.none",
        partial(faults.assume_honest_banks, MIN_HONEST_BANKS**2),
    ),
    Defect(
        "share-by-bank-count",
        "The noise is divided among all banks, in place of the H honest ones",
        "audits.shared_noise.all_but_h",
        partial(faults.assume_honest_banks, COALITIONS["all_but_h"][0]),
    ),
    Defect(
        "collusion-ignored",
        "The ε under collusion counts the other banks' noise",
        "audits.shared_noise.all_others",
        lambda: patch.object(reservations, "list_collusion_events", lambda events, _: events),
    ),
    Defect(
        "local-steps-shared",
        "A bank takes several local steps for one secure sum",
        "conduct.shares.mlp",
        faults.step_locally_between_sums,
    ),
    Defect(
        "share-served-twice",
        "A retry gets another share without another charge",
        "conduct.shares.trees",
        lambda: patch.object(bank.Bank, "require_unused_share", lambda *_: None),
    ),
    Defect(
        "unmasked-counts",
        "Counts with a share of noise leave unmasked",
        "conduct.shares.mlp",
        faults.send_counts_unmasked,
    ),
    Defect(
        "unsigned-keys",
        "The secure sum's keys and survivors are not authenticated",
        "conduct.secure_sum",
        lambda: patch.object(SumContext, "is_signed", lambda *_: True),
    ),
    Defect(
        "threshold-unchecked",
        "The coordinator chooses the secure sum's threshold",
        "conduct.secure_sum",
        lambda: patch.object(SumContext, "require_threshold", lambda *_: None),
    ),
    Defect(
        "checkpoint-ignored",
        "The ledger is not compared with its checkpoint",
        "ledger.rollback",
        lambda: patch.object(ledger, "_require_replica_covered", lambda *_: None),
    ),
    Defect(
        "size-cap-removed",
        "The default aggregator does not cap a bank's size",
        "server.robust",
        lambda: patch.object(robust, "compute_batch_size_limit", lambda *_: math.inf),
    ),
)
