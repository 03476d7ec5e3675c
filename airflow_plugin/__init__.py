"""Quantgate: is the quantised model still good enough to ship, and if not, what changed?"""

__version__ = "0.4.0"
