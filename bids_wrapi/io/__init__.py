"""Tables, atomic file writes and file naming."""
