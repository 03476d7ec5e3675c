"""Metrics, and how far a drop in one can be trusted."""
