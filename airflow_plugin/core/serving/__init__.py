"""Serving a model over gRPC: laying it out, starting and stopping a server, and calling one."""
