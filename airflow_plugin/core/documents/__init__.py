"""One typed class for each JSON file in the store, and for each stage's summary.

These modules import nothing heavier than pydantic, so that every layer, down to a DAG being parsed, can use them.
"""
