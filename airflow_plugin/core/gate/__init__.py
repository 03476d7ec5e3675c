"""Judging results against the user's limits. `judging.judge` is the way in. Each `*_checks` module has one subject."""
