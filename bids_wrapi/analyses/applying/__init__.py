"""Application of a saved model to new samples (--apply)."""
