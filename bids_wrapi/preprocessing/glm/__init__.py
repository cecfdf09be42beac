"""The first-level GLM: from preprocessed BOLD and events to one effect map per condition."""
