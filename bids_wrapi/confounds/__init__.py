"""Fold transformers: adjustments that are fitted to the training samples and applied to all."""
