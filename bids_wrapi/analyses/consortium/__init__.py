"""Comparison of results that were computed elsewhere: site summaries or any maps."""
