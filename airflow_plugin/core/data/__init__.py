"""Datasets: reading the files that people have, preprocessing them, and the form in which they are stored.

Everything that holds samples is a `Source` (source.py), and yields them as `Block`s (blocks.py).
"""
