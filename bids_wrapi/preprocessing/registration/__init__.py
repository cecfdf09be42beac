"""Affine alignment and geodesic shooting, on arrays."""
