"""Recording: running a whole dataset through a model on all cores, and keeping every output."""
