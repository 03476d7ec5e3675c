"""Comparing a candidate's recording with a reference's. `comparing.compare_recordings` is the way in."""
