"""The store: artifacts, the files that they are made from, and where both lie."""
