"""P-values, confidence intervals, regional scores and rankings."""
