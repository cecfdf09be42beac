"""Correlation matrices from region time series, or from BOLD and an atlas."""
