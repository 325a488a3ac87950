"""`dpxfin explain`: attributions for single rows, and private importance over a cohort."""

from dpxfin.api.explaining.cohort import DEFAULT_CLIP_NORM, CohortImportance, explain_cohort
from dpxfin.api.explaining.reasons import Explanation, explain

__all__ = ["DEFAULT_CLIP_NORM", "CohortImportance", "Explanation", "explain", "explain_cohort"]
