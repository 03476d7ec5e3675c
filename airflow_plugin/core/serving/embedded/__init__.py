"""The embedded server, which stands in where `tensorflow_model_server` is not installed.

A request passes from server.py to services.py, finds its model in versions.py, is checked in servable.py, and runs
in workers.py.
"""
