"""Results to BIDS files."""
