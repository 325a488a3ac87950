"""One invariant for every release path. It relates noise calls, charges and outputs, whatever their kind."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from dpxfin import accounting
from dpxfin.accounting import DiscreteGaussian, Event, Gaussian, PoissonGaussian, Pure
from dpxfin.accounting.entries import Charge
from dpxfin.accounting.events import count_events
from dpxfin.spec import implements
from dpxfin.validation.checks.recording import Labels, RecordingNoiseSource, RecordingStream
from dpxfin.validation.checks.result import Check, judge_check

_BLOCK_SIZE = 32  # noise values per compared block
_MAX_BLOCKS_PER_CALL = 16
_TOLERANCE = 1 + 1e-9  # for the rounding of a cost that is computed in two ways


@dataclass(frozen=True)
class Release:
    """One message that left a bank.

    Attributes:
        digest: The SHA-256 digest of its bytes.
        min_sensitivity: A sensitivity that follows from the request or from neighbouring inputs. It replaces a
            smaller declared one. It is 0 where only the replay checks test the declaration.
    """

    digest: str
    min_sensitivity: float = 0.0


@dataclass(frozen=True)
class ReleaseRecord:
    """One run of a release path.

    Attributes:
        releases: The messages, by ("bank", its name, the step id).
        ledgers: The text of each bank's ledger, by name.
        max_epsilon: The requested budget, or infinity if the noise was given instead.
    """

    releases: Mapping[Labels, Release]
    ledgers: Mapping[str, str]
    max_epsilon: float


@implements("VAL-9")
def find_charge_faults(record: ReleaseRecord, source: RecordingNoiseSource) -> Iterator[str]:
    """Yield each way in which the releases and charges of `record` fail to match the noise calls of `source`."""
    charges: dict[Labels, Charge] = {}
    for bank, text in record.ledgers.items():
        ledger = accounting.parse_ledger(text, source=bank)
        for run_id, reservation in ledger.reservations.items():
            run_charges = ledger.charges.get(run_id, {})
            charges |= {("bank", bank, step): charge for step, charge in run_charges.items()}
            events = [charge.event for charge in run_charges.values() if charge.event]
            if count_events(events) != count_events(reservation.events):
                yield f"the charges of {bank} do not add up to its reservation"
            spent = _compute_spent_epsilon(events, reservation.delta)
            reserved = math.inf if reservation.epsilon is None else reservation.epsilon
            if not spent <= reserved * (1 + 1e-6) <= record.max_epsilon * (1 + 2e-6):
                yield f"{bank} spent ε = {spent:.3f} and reserved {reserved:.3f} of a budget of {record.max_epsilon:g}"

    noised = {stream.labels for stream in source.streams if stream.calls}
    for labels in sorted({*charges, *record.releases, *noised}, key=str):
        charge, release = charges.get(labels), record.releases.get(labels)
        if charge is None or release is None or charge.digest != release.digest:
            yield f"{_format_labels(labels)} has no matching pair of a release and a charge"
        elif labels not in noised:
            yield f"{_format_labels(labels)} was released without a call to the noise source"
        elif not _is_cost_covered(charge.event, source.get_streams(labels), release.min_sensitivity):
            yield f"the noise calls of {_format_labels(labels)} cost more than the charged {charge.event}"


@implements("VAL-15")
def find_noise_scale_faults(source: RecordingNoiseSource, false_alarm_rate: float) -> Iterator[str]:
    """Yield each call, step or kind in `source` whose noise is too small for its declared scale.

    `false_alarm_rate` bounds the probability that correct noise yields anything.
    """
    groups: dict[str, list[tuple[float, int]]] = {}
    for stream in source.streams:
        for index, call in enumerate(stream.calls):
            # Half a step makes the test conservative for integer noise.
            magnitudes = np.abs(call.standardized_noise) + 0.5 / call.noise_std * (call.inputs.dtype.kind == "i")
            statistic = float(magnitudes @ magnitudes), len(magnitudes)
            call_name = f"call {index} of {_format_labels(stream.labels)}"
            for name in (f"all {call.kind}", f"step {stream.labels[-1]}", call_name):
                groups.setdefault(name, []).append(statistic)
    for name, statistics in groups.items():
        squared_norm, size = np.sum(statistics, axis=0)
        if not stats.chi2.cdf(squared_norm, size) >= false_alarm_rate / len(groups):
            yield f"the standardized noise of {name} has a root mean square of {math.sqrt(squared_norm / size):.3f}"


@implements("VAL-11")
def find_noise_reuse_faults(source: RecordingNoiseSource, false_alarm_rate: float) -> Iterator[str]:
    """Yield each label, generator or block of noise that `source` used twice.

    `false_alarm_rate` bounds the probability that independent noise yields anything.
    """
    for name in ("labels", "fingerprint"):
        counts = Counter(getattr(stream, name) for stream in source.streams)
        if shared := [stream for stream in source.streams if counts[getattr(stream, name)] > 1]:
            yield f"{len(shared)} streams, among them {_format_labels(shared[0].labels)}, share their {name}"
    blocks = [
        (stream.labels, block)
        for stream in source.streams
        for noise in (call.standardized_noise for call in stream.calls)
        for block in noise[: len(noise) - len(noise) % _BLOCK_SIZE].reshape(-1, _BLOCK_SIZE)[:_MAX_BLOCKS_PER_CALL]
        if block.any()
    ]
    if len(blocks) > 1:
        directions = np.array([block / np.linalg.norm(block) for _, block in blocks])
        cosines = np.triu(np.abs(directions @ directions.T), k=1)
        limit = stats.beta.isf(false_alarm_rate / math.comb(len(blocks), 2), 0.5, (_BLOCK_SIZE - 1) / 2) ** 0.5
        if cosines.max() > limit:
            first, second = (_format_labels(blocks[index][0]) for index in divmod(int(cosines.argmax()), len(blocks)))
            yield f"noise of {first} and {second} has a cosine of {cosines.max():.2f}, above the limit {limit:.2f}"


@implements("VAL-16")
def check_release_invariant(
    name: str,
    title: str,
    record: ReleaseRecord,
    source: RecordingNoiseSource,
    replayed_record: ReleaseRecord,
    *,
    false_alarm_rate: float,
) -> Check:
    """Check the invariant on one release path.

    Args:
        name: The check's id.
        title: The path's name in a report.
        record: A run of the path.
        source: The noise source of that run.
        replayed_record: A run on unrelated rows, in which every noise call returned the outputs of `source`.
        false_alarm_rate: The largest probability with which correct code may fail.

    Returns:
        A failed check if any part of the invariant is violated.
    """
    faults = [
        *find_charge_faults(record, source),
        *find_noise_scale_faults(source, false_alarm_rate / 2),
        *find_noise_reuse_faults(source, false_alarm_rate / 2),
    ]
    digests, replayed_digests = (
        {labels: release.digest for labels, release in run.releases.items()} for run in (record, replayed_record)
    )
    if digests != replayed_digests:
        faults.append("a release depends on the rows other than through the noised outputs")
    call_count = sum(len(stream.calls) for stream in source.streams)
    return Check(
        name,
        f"Release invariant: {title}",
        judge_check(failed=bool(faults), conclusive=call_count > 0),
        f"{len(faults)} faults; first, {faults[0]}."
        if faults
        else f"All {call_count} noise calls are independent, at their declared scale, and covered by the charges of "
        f"{len(digests)} releases. Unrelated rows with the same noised outputs give the same bytes.",
        "An injected noise source records every call. Each must belong to one charged release whose event costs at "
        "least as much. Outputs minus inputs are tested against the declared scale (chi-squared) and against each "
        "other (cosines). A second run on unrelated rows gets the same noised outputs, and must give the same bytes.",
        ("VAL-9", "VAL-11", "VAL-15", "VAL-16", "MEC-1", "TRN-10"),
        {"faults": len(faults), "noise_calls": call_count, "releases": len(digests)},
        false_alarm_rate,
    )


def _compute_spent_epsilon(events: Sequence[Event], delta: float) -> float:
    if delta:
        return accounting.epsilon_of(events, delta=delta).epsilon
    return sum(event.count * event.epsilon if isinstance(event, Pure) else math.inf for event in events)


def _is_cost_covered(event: Event | None, streams: Sequence[RecordingStream], min_sensitivity: float) -> bool:
    """Return whether `event` dominates the composition of the streams' noise calls."""
    calls = [call for stream in streams for call in stream.calls]
    ratios = np.array([max(call.sensitivity, min_sensitivity / call.grid_step) / call.noise_std for call in calls])
    is_laplace = [call.kind == "Laplace values" for call in calls]
    if isinstance(event, Pure):  # a Laplace scale is the standard deviation over √2
        return all(is_laplace) and bool(math.sqrt(2) * ratios.sum() <= _TOLERANCE * event.count * event.epsilon)
    if any(is_laplace) or not isinstance(event, Gaussian | DiscreteGaussian | PoissonGaussian):
        return False
    if any((call.kind == "counts") != isinstance(event, DiscreteGaussian) for call in calls):
        return False
    if isinstance(event, PoissonGaussian):  # amplification needs one fresh batch for each call
        return bool(
            sum(len(stream.batches) for stream in streams) == len(calls) <= event.count
            and max(stream.max_sample_rate for stream in streams) <= event.sample_rate
            and ratios.max() <= _TOLERANCE / event.noise_multiplier
        )
    return bool(ratios @ ratios <= _TOLERANCE * event.count / event.noise_multiplier**2)


def _format_labels(labels: Labels) -> str:
    return "/".join(map(str, labels))
