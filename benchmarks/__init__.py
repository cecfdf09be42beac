"""Timings and long simulations. Each module is a command: python -m benchmarks.NAME."""
