"""Compiling a model for an Arm NPU."""
