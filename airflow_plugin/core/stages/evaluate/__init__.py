"""Comparing a candidate's recording with a reference's."""
