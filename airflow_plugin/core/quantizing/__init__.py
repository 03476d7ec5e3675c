"""From a stage's float model to a stored quantised one, for `quantize` and `repair` alike."""
