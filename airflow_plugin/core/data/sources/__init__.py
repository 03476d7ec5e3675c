"""One `Source` for each kind of dataset that a user may give."""
