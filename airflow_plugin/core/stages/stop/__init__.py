"""Stopping a server."""
