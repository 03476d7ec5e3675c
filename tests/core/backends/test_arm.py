import csv
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.support.running import bare_outputs, refused
from tests.support.tosa import run_reference_model
from tests.support.zoo import tflite_of

pytestmark = pytest.mark.slow


def test_keyword_spotting_gets_velas_own_figures_and_a_tosa_file_that_runs(quantgate, reference_data):
    from ai_edge_litert.interpreter import OpResolverType

    model, path = reference_data / "mlperf-tiny" / "kws_ref_model.tflite", quantgate.folder / "kws.tosa"
    result = quantgate.compile(model=model, output=path)
    options = "--accelerator-config ethos-u55-128 --config Arm/vela.ini"
    options += " --system-config Ethos_U55_High_End_Embedded --memory-mode Shared_Sram"
    log = subprocess.check_output(
        [Path(sys.executable).with_name("vela"), model, *options.split()], cwd=quantgate.folder, text=True
    )
    with next(quantgate.folder.glob("output/*.csv")).open() as file:
        cycles = int(next(csv.DictReader(file))["cycles_total"])
    estimates = result.summary["estimates"]
    assert (estimates["cycles"], estimates["cpu_operators"]) == (cycles, 0)
    assert [f"{estimates[name]:.2f}" for name in ("sram_kib", "flash_kib")] == re.findall(r"used +([\d.]+) KiB", log)
    assert result.summary["compression_ratio"] == pytest.approx(
        path.stat().st_size / len(zlib.compress(path.read_bytes())), rel=0.02
    )
    x = np.random.default_rng(0).integers(70, 96, (1, 49, 10, 1), "i1")
    np.testing.assert_allclose(
        run_reference_model(quantgate, path, x), bare_outputs(model, x, OpResolverType.BUILTIN_REF), atol=2
    )
    assert quantgate.compile(model=path).summary["tosa_bytes"] == result.summary["tosa_bytes"]
    verdicts = [quantgate.gate(compilation=result, max_npu_cycles=cycles + step).summary["verdict"] for step in (0, -1)]
    assert verdicts == ["pass", "fail"]


def test_a_fallback_to_the_cpu_never_passes_as_few_cycles(quantgate, digits):
    with refused("float", "CPU"):
        quantgate.compile(model=digits.float)
    result = quantgate.compile(model=digits.int8)  # Its float interface is converted on the CPU.
    assert result.summary["estimates"]["cpu_operators"] == 2
    assert "tfl.quantize" in result.summary["estimates"]["cpu_tensors"]
    assert "on the CPU" in quantgate.gate(compilation=result, max_npu_cycles=10**9).summary["reason"]
    whole = quantgate.quantize(model=digits.saved, calibration=digits.calibration, interface="int8")
    assert (
        quantgate.gate(
            evaluation=digits.evaluate(quantgate, whole), compilation=quantgate.compile(model=whole)
        ).summary["verdict"]
        == "pass"
    )
    assert (
        "another model"
        in quantgate.gate(
            evaluation=digits.evaluate(quantgate, digits.int8), compilation=quantgate.compile(model=whole)
        ).summary["reason"]
    )


def test_a_damaged_tosa_file_is_refused(quantgate, digits):
    quantgate.compile(model=tflite_of(digits.int8), output=quantgate.folder / "whole.tosa")
    (quantgate.folder / "cut.tosa").write_bytes((quantgate.folder / "whole.tosa").read_bytes()[:3000])
    with refused("validate the TOSA file"):
        quantgate.compile(model=quantgate.folder / "cut.tosa")


def test_weights_count_as_sram_where_there_is_no_other_memory(quantgate, digits):
    shared, only = (
        quantgate.compile(model=digits.int8, memory_mode=mode).summary["estimates"]
        for mode in ("Shared_Sram", "Sram_Only")
    )
    assert only["flash_kib"] == 0
    assert only["sram_kib"] == pytest.approx(shared["sram_kib"] + shared["flash_kib"], rel=0.3)
