"""Timing a model beside its float model."""
