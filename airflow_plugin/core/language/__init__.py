"""Language models. A whole vocabulary for each token is too much to record, so two models run side by side here."""
