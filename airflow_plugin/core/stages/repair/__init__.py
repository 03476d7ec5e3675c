"""Searching for a quantised model that passes."""
