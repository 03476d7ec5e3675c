"""Load tests: sending prebuilt requests to a server, timing its answers and checking them.

The stage builds the requests (payloads.py) and starts client processes (clients.py, client_process.py). Each sends
one window of traffic at a time (window.py), from threads (threaded.py) or from an event loop (event_loop.py).
The stage then turns their measurements into figures (figures.py).
"""
