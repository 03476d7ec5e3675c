"""The example DAGs, and the models and data that their defaults name."""

import importlib.util
import shutil
from pathlib import Path

from airflow_plugin.core.base.processes import module_command
from airflow_plugin.core.base.temporary import temporary_folder
from airflow_plugin.core.base.tools import require_modules, run_program
from airflow_plugin.core.store.locations import Location
from airflow_plugin.core.store.store import Store


def copy_example_dags(folder: Path, replace: bool) -> dict[str, bool]:
    """Copy the DAGs, keeping existing files unless `replace` is set. Return whether each file was written."""
    package = Path(__file__).parents[1]
    source = next(path for path in (package / "example_dags", package.parent / "dags") if path.is_dir())
    folder.mkdir(parents=True, exist_ok=True)
    written = {}
    for path in sorted(source.glob("*.py")):
        written[path.name] = replace or not (folder / path.name).exists()
        if written[path.name]:
            shutil.copyfile(path, folder / path.name)
    return written


def write_demo_data(store: Store, with_torch: bool) -> Location:
    """Train the demo's models that are missing from `demo/` under the first root, and return that folder."""
    target = store.locate(store.settings.roots[0]) / "demo"
    trainers = {"train_keras": "model.keras"}
    if with_torch and importlib.util.find_spec("torch") and importlib.util.find_spec("safetensors"):
        trainers["train_torch"] = "weights.safetensors"
    for trainer, model in trainers.items():
        if {model, "evaluation.npz", "pool.npz"} <= set(target.children()):
            continue
        require_modules("sklearn")
        with temporary_folder() as scratch:
            (folder := scratch / "demo").mkdir()
            run_program("train the demo's model", module_command(f"{__package__}.{trainer}", str(folder)), scratch)
            for path in folder.iterdir():
                (target / path.name).write(path.read_bytes())
    return target
