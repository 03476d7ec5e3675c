"""Publishing a model that passed."""
