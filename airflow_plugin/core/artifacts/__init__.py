"""The store of artifacts, which are the stages' immutable results, and the fetching of the inputs that they are made
from.
"""
