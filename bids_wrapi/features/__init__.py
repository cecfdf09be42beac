"""Files to rows, the store that holds them, and its two passes."""
