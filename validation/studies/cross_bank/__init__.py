"""Pricing Cross-Bank Context in Federated Anti-Money Laundering (Losavio et al., arXiv:2610.35996)."""

from dataclasses import dataclass, replace
from typing import Literal

from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.cross_bank.claims import CrossBankClaims, evaluate_claims
from dpxfin.validation.studies.cross_bank.experiment import CrossBankResults, run_experiment
from dpxfin.validation.studies.cross_bank.report import build_report
from dpxfin.validation.studies.cross_bank.settings import QUICK, Plan

__all__ = ["Plan", "run"]


@dataclass(frozen=True)
class CrossBankOutput(CrossBankResults):
    """The content of results.json: the measurements, and these fields.

    Attributes:
        findings: The evaluated claims.
        guarantee: Always False: the results are not private.
    """

    findings: CrossBankClaims
    guarantee: Literal[False] = False


def run(context: StudyContext, plan: Plan | None = None) -> StudyResult[CrossBankOutput]:
    """Run the cross-bank study.

    Args:
        context: The table, the seeds and the checkpoints.
        plan: The study's sizes. By default, the full or the quick plan, as `context.quick` selects.

    Returns:
        The report and results. The study fails only if a published ε is not reproduced, whatever the claims' claims.

    Raises:
        DataError: The table is invalid, has too few banks, or lacks a class in one period.
    """
    plan = plan or (QUICK if context.quick else Plan())
    results = run_experiment(context, replace(plan, seeds=context.seeds or plan.seeds))
    claims = evaluate_claims(results)
    report = build_report(results, claims, context.provenance, quick=context.quick)
    passed = all(comparison.agrees is not False for comparison in results.accounting)
    return StudyResult(report, CrossBankOutput(**vars(results), findings=claims), passed)
