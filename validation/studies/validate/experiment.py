"""The checks and the planted defects, as resumable steps of the study."""

from functools import partial

from dpxfin.validation.checks import suite
from dpxfin.validation.checks.defects import DEFECTS
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.suite import DefectTrial, ProbeResult, run_defect_trial
from dpxfin.validation.studies.context import StudyContext


def run_probes(context: StudyContext, device: str) -> list[ProbeResult]:
    """Run every probe without a defect.

    Args:
        context: Gives the seed, the scale and the checkpoints.
        device: The device that trains.

    Returns:
        Each probe with its checks.
    """
    return [
        (probe, context.run_step(f"Checking {probe.name}", list[Check], partial(probe.run, context.seed)))
        for probe in suite.probes(device, quick=context.quick)
    ]


def run_defect_trials(context: StudyContext, probe_results: list[ProbeResult]) -> list[DefectTrial]:
    """Plant each defect in turn, and repeat the probe of its check.

    Args:
        context: Gives the seed and the checkpoints.
        probe_results: The result of `run_probes` for `context`.

    Returns:
        One trial for each of `DEFECTS`.
    """
    return [
        context.run_step(
            f"Planting {defect.name}", DefectTrial, partial(run_defect_trial, defect, probe_results, context.seed)
        )
        for defect in DEFECTS
    ]
