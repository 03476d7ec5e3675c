"""Joining the shards of a recording."""
