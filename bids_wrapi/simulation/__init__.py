"""Simulated gray-matter studies with a known ground truth, for the demo, tests and benchmarks."""
