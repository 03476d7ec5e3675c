"""The search for a quantised model that passes the gate. `search.py` decides what to try, and `bench.py` tries it."""
