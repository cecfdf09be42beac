"""Splitters, permutation schemes, cross-validation, tuning and metrics."""
