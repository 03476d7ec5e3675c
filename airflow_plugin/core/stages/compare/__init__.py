"""Comparing several verdicts."""
