import numpy as np
import pytest


@pytest.mark.parametrize("distribution", ["truncated_normal", "uniform"])
def test_synthetic_data_is_seeded_and_marked(quantgate, distribution):
    from scipy import stats

    def draw(**more):
        return quantgate.arrays("dataset", synthetic=distribution, shape="20,20", count=50, reuse=False, **more)[
            "input"
        ]

    law = stats.truncnorm(-2, 2, 127, 60) if distribution == "truncated_normal" else stats.uniform(0, 255)
    assert stats.kstest(draw().ravel(), law.cdf).pvalue > 0.01
    assert np.array_equal(draw(), draw())
    assert not np.array_equal(draw(), draw(seed=1))
    assert draw(dtype="uint8").dtype == np.uint8
    assert quantgate.sample(dataset=quantgate.dataset(synthetic=distribution, shape=[3], count=9), count=2).summary[
        "synthetic"
    ]
