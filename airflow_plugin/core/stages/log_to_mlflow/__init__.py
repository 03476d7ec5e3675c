"""Logging a verdict to MLflow."""
