"""Deciding whether a candidate may ship."""
