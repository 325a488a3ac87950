"""The release paths of the graph models' protected payloads. The models' weights have no guarantee."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dpxfin.accounting import Ledger
from dpxfin.federation.responses import hash_response
from dpxfin.graph.federation import GraphSettings
from dpxfin.graph.federation.payloads import PayloadProtector, plan_protection
from dpxfin.validation.checks.recording import Labels, RecordingNoiseSource
from dpxfin.validation.checks.releases import Release, ReleaseRecord

_PAYLOAD_SHAPE = (1024, 8)  # enough noise values to detect a scale that is 5% too small


def release_graph_counts(rng: np.random.Generator, source: RecordingNoiseSource, seed: int) -> ReleaseRecord:
    """Release two silos' degrees from `rng` through `source`. One payment changes two degrees by 1 each."""
    settings = GraphSettings(interface="observable+degree", count_epsilon=0.5, seed=seed)
    return _release_payloads(
        settings, source, lambda protector: protector.release_increments(rng.poisson(3, _PAYLOAD_SHAPE)), 2.0
    )


def release_graph_states(rng: np.random.Generator, source: RecordingNoiseSource, seed: int) -> ReleaseRecord:
    """Release two silos' states from `rng` through `source`. One payment can negate two clipped states."""
    settings = GraphSettings(interface="eobi", state_noise=4.0, seed=seed)
    return _release_payloads(
        settings,
        source,
        lambda protector: protector.release_states(rng.standard_normal(_PAYLOAD_SHAPE, np.float32)),
        math.hypot(2 * settings.clip_norm, 2 * settings.clip_norm),
    )


def _release_payloads(
    settings: GraphSettings,
    source: RecordingNoiseSource,
    release_payload: Callable[[PayloadProtector], NDArray[np.generic]],
    sensitivity: float,
) -> ReleaseRecord:
    protection = plan_protection(settings, state_release_count=3)
    assert protection is not None
    releases: dict[Labels, Release] = {}
    ledgers = [Ledger(None, name) for name in ("silo-1", "silo-2")]
    for ledger in ledgers:
        protector = PayloadProtector(ledger, protection, settings, source)
        for index in range(protection.event.count):
            digest = hash_response(release_payload(protector).astype(np.float64))
            releases["bank", ledger.bank, f"payload-{index + 1}"] = Release(digest, sensitivity)
    return ReleaseRecord(
        releases, {ledger.bank: ledger.text() for ledger in ledgers}, settings.count_epsilon or math.inf
    )
