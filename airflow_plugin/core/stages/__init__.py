"""One folder for each command: its spec, and its `action.py`, its `run.py` or both."""
