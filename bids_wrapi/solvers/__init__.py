"""Numerical optimizers that the estimators share."""
