import csv
import json
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from airflow_plugin.core.environment.tools import tool_program
from tests.support.running import bare_outputs, refused
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


def run_reference_model(qg, path, x):
    """The output of TOSA's reference model for a file with one input and one output."""
    folder, tools = qg.folder / "reference", qg.store.settings.tools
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


def test_keyword_spotting_gets_velas_own_figures_and_a_tosa_file_that_runs(qg, reference_data):
    from ai_edge_litert.interpreter import OpResolverType

    model, path = reference_data / "mlperf-tiny" / "kws_ref_model.tflite", qg.folder / "kws.tosa"
    result = qg.compile(model=model, output=path)
    options = "--accelerator-config ethos-u55-128 --config Arm/vela.ini"
    options += " --system-config Ethos_U55_High_End_Embedded --memory-mode Shared_Sram"
    log = subprocess.check_output(
        [Path(sys.executable).with_name("vela"), model, *options.split()], cwd=qg.folder, text=True
    )
    with next(qg.folder.glob("output/*.csv")).open() as file:
        cycles = int(next(csv.DictReader(file))["cycles_total"])
    found = result.summary["estimates"]
    assert (found["cycles"], found["cpu_operators"]) == (cycles, 0)
    assert [f"{found[name]:.2f}" for name in ("sram_kib", "flash_kib")] == re.findall(r"used +([\d.]+) KiB", log)
    assert result.summary["compression_ratio"] == pytest.approx(
        path.stat().st_size / len(zlib.compress(path.read_bytes())), rel=0.02
    )
    x = np.random.default_rng(0).integers(70, 96, (1, 49, 10, 1), "i1")
    np.testing.assert_allclose(
        run_reference_model(qg, path, x), bare_outputs(model, x, OpResolverType.BUILTIN_REF), atol=2
    )
    assert qg.compile(model=path).summary["tosa_bytes"] == result.summary["tosa_bytes"]
    verdicts = [qg.gate(compilation=result, max_npu_cycles=cycles + step).summary["verdict"] for step in (0, -1)]
    assert verdicts == ["pass", "fail"]


def test_a_fallback_to_the_cpu_never_passes_as_few_cycles(qg, digits):
    with refused("float", "CPU"):
        qg.compile(model=digits.float)
    result = qg.compile(model=digits.int8)  # Its float interface is converted on the CPU.
    assert (
        result.summary["estimates"]["cpu_operators"] == 2
        and "tfl.quantize" in result.summary["estimates"]["cpu_tensors"]
    )
    assert "on the CPU" in qg.gate(compilation=result, max_npu_cycles=10**9).summary["reason"]
    whole = qg.quantize(model=digits.saved, calibration=digits.calibration, interface="int8")
    assert (
        qg.gate(evaluation=digits.evaluate(qg, whole), compilation=qg.compile(model=whole)).summary["verdict"] == "pass"
    )
    assert (
        "another model"
        in qg.gate(evaluation=digits.evaluate(qg, digits.int8), compilation=qg.compile(model=whole)).summary["reason"]
    )


def test_a_damaged_tosa_file_is_refused(qg, digits):
    qg.compile(model=tflite_of(digits.int8), output=qg.folder / "whole.tosa")
    (qg.folder / "cut.tosa").write_bytes((qg.folder / "whole.tosa").read_bytes()[:3000])
    with refused("validate the TOSA file"):
        qg.compile(model=qg.folder / "cut.tosa")
