"""dpxfin's noise and ledger for Opacus and scikit-learn. Each module imports only its own library and the core."""
