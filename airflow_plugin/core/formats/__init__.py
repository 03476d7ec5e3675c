"""Model formats. One adapter for each says how to recognise, open, export, quantise and publish it.

`table.py` lists them. No other package tells formats apart by name, and none of these modules imports a framework
until a model needs it.
"""
