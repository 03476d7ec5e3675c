"""Arm's own reference model, as the judge of a TOSA file."""

import json
import re
import subprocess

import numpy as np

from airflow_plugin.core.base.tools import tool_program


def run_reference_model(quantgate, path, x):
    """The output of TOSA's reference model for a file with one input and one output."""
    folder, tools = quantgate.folder / "reference", quantgate.store.settings.tools
    folder.mkdir(exist_ok=True)
    listing = subprocess.check_output([tool_program(tools, "tosa", "tosa-translate"), "--deserialize", path], text=True)
    names = re.findall(r'tosa.tensor_name = "(\w+)"', re.search("func.func.*", listing)[0])
    np.save(folder / "in.npy", x)
    (folder / "model.tosa").write_bytes(path.read_bytes())
    files = {
        "tosa_file": "model.tosa",
        "ifm_name": names[:1],
        "ifm_file": ["in.npy"],
        "ofm_name": names[1:],
        "ofm_file": ["out.npy"],
    }
    (folder / "desc.json").write_text(json.dumps(files))
    subprocess.run(
        [tool_program(tools, "tosa", "tosa_reference_model"), "--test_desc", folder / "desc.json"], check=True
    )
    return np.load(folder / "out.npy")
