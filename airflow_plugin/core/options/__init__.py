"""What all arguments have in common, and the groups of options that several stages share."""
