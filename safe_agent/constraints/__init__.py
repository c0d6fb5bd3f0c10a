"""Constraint surrogates, cost estimates and Lagrange multipliers."""
