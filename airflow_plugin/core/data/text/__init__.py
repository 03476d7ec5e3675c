"""Tables, and other text that is split into cells."""
