"""Comparing a candidate with the promoted model."""
