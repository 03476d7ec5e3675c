"""Picking a calibration set."""
