"""Sending traffic to a server, and measuring its answers."""
