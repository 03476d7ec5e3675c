"""Exporting a model."""
