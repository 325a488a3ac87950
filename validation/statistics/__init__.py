"""Detection metrics, bootstrap intervals, equivalence tests and drift. Importing this loads NumPy alone."""

from dpxfin.validation.statistics.detection import (
    ALERT_BUDGETS,
    BudgetMetrics,
    Detection,
    DetectionMetrics,
    PrecisionRecall,
    compare,
    evaluate,
)
from dpxfin.validation.statistics.estimate import Estimate, mean_interval, share_interval
from dpxfin.validation.statistics.ranking import auc, auprc, ks, minority_f1, recall_at
from dpxfin.validation.statistics.resampling import bootstrap, paired_bootstrap
from dpxfin.validation.statistics.stability import Drift, drift, psi
from dpxfin.validation.statistics.tost import Equivalence, Samples, equivalence, equivalences, holm

__all__ = [
    "ALERT_BUDGETS",
    "BudgetMetrics",
    "Detection",
    "DetectionMetrics",
    "Drift",
    "Equivalence",
    "Estimate",
    "PrecisionRecall",
    "Samples",
    "auc",
    "auprc",
    "bootstrap",
    "compare",
    "drift",
    "equivalence",
    "equivalences",
    "evaluate",
    "holm",
    "ks",
    "mean_interval",
    "minority_f1",
    "paired_bootstrap",
    "psi",
    "recall_at",
    "share_interval",
]
