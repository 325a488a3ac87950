"""The notices that mark output which no privacy guarantee covers."""

INTERNAL = "Internal: computed from raw rows and not covered by the privacy guarantee. Keep it inside the bank."
SEEDED = "Computed from raw rows with seeded noise. This report is not covered by any guarantee."
NO_GUARANTEE = "no guarantee"  # in place of an ε
