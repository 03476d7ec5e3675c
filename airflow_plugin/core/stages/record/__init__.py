"""Running a model over a dataset."""
