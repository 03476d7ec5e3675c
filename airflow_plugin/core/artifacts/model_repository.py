"""The layout of a model repository, which a server watches: NAME/VERSION/, with a whole number for each version."""

from airflow_plugin.core.artifacts.locations import Location


def version_folders(model_folder: Location) -> dict[int, Location]:
    """Return a model's versions from the lowest up. As for TensorFlow Serving, "00123" is version 123."""
    names = [name for name in model_folder.children() if name.isascii() and name.isdigit()]
    return {int(name): model_folder / name for name in sorted(names, key=int)}
