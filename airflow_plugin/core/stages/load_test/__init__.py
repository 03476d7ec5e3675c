"""Loading a server, and measuring its latency."""
