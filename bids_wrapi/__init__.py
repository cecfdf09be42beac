"""Kernel machines on brain maps: where a model looks, and whether two models agree."""

__version__ = "0.1.0"
