"""How the outputs of Arm's builds of the runtimes differ from this machine's. It needs Debian's apt and qemu-user."""

import os
import shlex
import sys
from unittest import mock

import numpy as np

from airflow_plugin.core.base.libraries import library_versions
from benchmarks.measuring import DATA, quantgate, report, rival
from benchmarks.targets import random_samples
from tests.support.devices import Device

CORTEX_A76 = (
    "processor\t: {}\nFeatures\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp\n"
    "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0b\nCPU revision\t: 1\n\n"
)


def install_arm_python(folder):
    """Debian's packages are only unpacked, with a state of their own, so this machine's stay as they are."""
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": os.getenv("USER", "root"),
    }
    settings |= {"Dir::State": folder, "Dir::State::status": folder / "status", "Dir::Cache": folder}
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    yield ["mkdir", "-p", folder / "lists/partial", folder / "archives/partial", folder / "bin"]
    yield ["touch", folder / "status"]
    yield [*apt, "update"]
    yield [*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"]
    yield from (["dpkg-deb", "--extract", path, folder / "root"] for path in sorted(folder.glob("archives/*.deb")))
    python = next(folder.glob("root/usr/bin/python3.*[0-9]"))
    pins = [
        f"{name}=={version}" for name, version in library_versions(["numpy", "ai-edge-litert", "onnxruntime"]).items()
    ]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    yield [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", *platforms,
           "--python-version", python.name.removeprefix("python"), "--target", folder / "wheels", *pins]  # fmt: skip
    # The runtimes choose their kernels by this file, and the emulator would show them the host's.
    (folder / "root/proc").mkdir()
    (folder / "root/proc/cpuinfo").write_text("".join(CORTEX_A76.format(core) for core in range(os.cpu_count())))
    emulator = [
        "qemu-aarch64",
        "-cpu",
        "cortex-a76",
        "-L",
        folder / "root",
        "-E",
        f"PYTHONPATH={folder}/wheels",
        python,
    ]
    (folder / "bin/python3").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, emulator))} "$@"\n')
    yield ["chmod", "+x", folder / "bin/python3"]


def differences(name, model, data, device):
    on_host, on_arm = (
        quantgate("record", "--model", model, "--dataset", data, *words, keep=True)
        for words in ([], ["--target", device.url])
    )
    summary = quantgate("evaluate", "--reference", on_host.uri, "--candidate", on_arm.uri, keep=True).summary
    found, processor = summary["on_host"], summary["target"]["identity"]["processor"]
    largest = f"{found['largest_steps']:.0f} steps" if found["largest_steps"] else f"{found['largest_difference']:.2g}"
    agreement = "" if summary["agreement"] is None else f"; the top class agrees on {summary['agreement']:.0%}"
    counts = f"{found['different_samples']} of {found['samples']}"
    report(f"{name} on {processor.split()[0]}: {counts} differ, by up to {largest}{agreement}")


def run(folder):
    programs = rival("arm-python", install_arm_python) / "bin"
    photos = ["--source", DATA / "coco-128/images", "--image-size", 352, "--fit", "stretch", "--divide-by", 255]
    quantgate("dataset", *photos, "--channel-order", "BGR", "--layout", "NCHW", "--output", folder / "photos.npz")
    np.savez(folder / "few.npz", x=next(iter(np.load(folder / "photos.npz").values()))[:8])
    detector = next((DATA / "detector").glob("*.onnx"))
    quantgate("quantize", "--model", detector, "--calibration", folder / "photos.npz", "--output", folder / "int8.onnx")
    with Device(folder / "device", programs) as device, mock.patch.dict(os.environ, HOME=str(device.client_home)):
        for name in ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"):
            model = DATA / "mlperf-tiny" / f"{name}.tflite"
            differences(name, model, random_samples(folder / f"{name}.npz", model, 40), device)
        model = DATA / "coral/mobilenet_v2_1.0_224_quant.tflite"
        differences("MobileNetV2 in uint8", model, random_samples(folder / "large.npz", model, 8), device)
        for name, model in (("the detector in float", detector), ("the detector in INT8", folder / "int8.onnx")):
            differences(name, model, folder / "few.npz", device)
