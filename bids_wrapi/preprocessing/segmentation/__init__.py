"""Bias correction and tissue classification of a T1w scan, on arrays."""
