"""Removing old artifacts."""
