"""Measuring an importance matrix, once for all the types that a language model is quantised to."""
