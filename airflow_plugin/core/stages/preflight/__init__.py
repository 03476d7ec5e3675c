"""Trying a check on a few samples."""
