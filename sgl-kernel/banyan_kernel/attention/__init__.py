"""Paged attention: the table of its backends, and the work list that they read."""
