"""Preparing a dataset."""
