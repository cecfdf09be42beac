"""From a BIDS directory and its tables to one table of samples."""
