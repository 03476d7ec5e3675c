import pytest

from tests.support.zoo import tflite_of


@pytest.fixture(scope="module")
def variants(digits):
    return [
        tflite_of(
            digits.quantgate.quantize(
                model=digits.float, calibration=digits.quantgate.sample(dataset=digits.pool, count=100, seed=n)
            )
        )
        for n in range(3)
    ]
