import shutil

import pytest

from airflow_plugin.demo import train_torch
from tests.support.airflow_site import Site
from tests.support.running import wait_for
from tests.support.zoo import tflite_of


@pytest.fixture(scope="package")
def site(tmp_path_factory, digits, zoo):
    site = Site(tmp_path_factory.mktemp("site"))
    site.add_demo(digits)
    site.add_copy_of_nightly("backfilled", "{date}")
    site.add_copy_of_nightly("repaired", is_scheduled=False)
    for name, path in {"heavy": zoo.heavy(), "int8": tflite_of(digits.int8), "float": tflite_of(digits.float)}.items():
        shutil.copy(path, site.data / f"{name}.tflite")
    with site.airflow.preparing():
        train_torch.train(site.data / "demo")
    with site.airflow:
        yield site


@pytest.fixture(scope="package")
def nightly(site):
    site.unpause("nightly_tflite")
    (run,) = wait_for(lambda: site.runs("nightly_tflite", run_type="scheduled"), 60, 1)
    assert run.succeeds()
    return run
