"""Copying a result out of the store, for a command's `--output`."""
