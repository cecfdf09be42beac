"""Executors, checkpoints, resource limits, progress and compilation."""
