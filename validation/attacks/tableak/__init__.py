"""TabLeak (Vero, Balunović, Dimitrov and Vechev, ICML 2023): rebuild table rows from one federated update."""

from dpxfin.validation.attacks.tableak.attack import Reconstruction, reconstruct
from dpxfin.validation.attacks.tableak.labels import recover_labels
from dpxfin.validation.attacks.tableak.layout import Layout
from dpxfin.validation.attacks.tableak.scoring import guess_constant_rows, guess_random_rows, match_rows, score
from dpxfin.validation.attacks.tableak.victim import Victim

__all__ = [
    "Layout",
    "Reconstruction",
    "Victim",
    "guess_constant_rows",
    "guess_random_rows",
    "match_rows",
    "reconstruct",
    "recover_labels",
    "score",
]
