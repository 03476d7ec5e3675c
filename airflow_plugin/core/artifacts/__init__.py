"""The store: immutable folders of results, each with a manifest of what it holds and what it came from."""
