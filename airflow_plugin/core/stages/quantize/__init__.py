"""Quantising a model."""
