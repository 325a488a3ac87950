"""Attacks on models and updates, and the lower bounds on ε that their success implies."""
