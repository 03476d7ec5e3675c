"""Decoding images, and bringing them to the size that a model takes."""
