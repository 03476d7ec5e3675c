"""Judging measurements against the user's limits. `rules.py` lists every rule, and its `judge` is the way in."""
