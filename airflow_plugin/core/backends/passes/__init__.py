"""Rewriting a model so that it loses less to quantisation. Each pass is written once, for every format."""
