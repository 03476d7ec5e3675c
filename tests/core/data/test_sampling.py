import numpy as np
import pytest

from tests.support.running import refused

POOL = np.arange(5050 * 2, dtype="f").reshape(-1, 2)


LABELS = np.concatenate([np.repeat(np.arange(10), [2500, 1000, 500, 400, 300, 200, 50, 30, 19, 1]), np.arange(50) % 5])


def picks(quantgate, rows=slice(5000), **more):
    actual = quantgate.arrays(
        "sample", dataset=quantgate.npz(x=POOL[rows], label=LABELS[rows]), **{"count": 200} | more
    )
    return set(actual["x"][:, 0].tolist())


def test_a_sample_too_large_or_empty_is_refused(quantgate):
    with refused("count is 6", "only 5 samples"):
        picks(quantgate, slice(5), count=6)
    with refused("count is 0", "greater than 0"):
        picks(quantgate, count=0)


def test_a_pool_sorted_by_class_is_covered_in_proportion(quantgate):
    source = quantgate.npz(x=POOL[:5000], label=LABELS[:5000])
    counts = np.bincount(quantgate.arrays("sample", dataset=source, count=200)["label"])
    assert counts.min() == 1
    assert np.abs(counts - np.bincount(LABELS[:5000]) / 25).max() <= 2
    assert quantgate.sample(dataset=source, count=10).summary["class_coverage"]["covered"] == 10


@pytest.mark.parametrize("strategy", ["uniform", "stratified"])
def test_a_pool_that_grew_or_was_shuffled_keeps_its_picks(quantgate, strategy):
    before = picks(quantgate, strategy=strategy)
    assert len(before & picks(quantgate, slice(5050), strategy=strategy)) >= 194
    assert picks(quantgate, np.random.default_rng(0).permutation(5000), strategy=strategy) == before
    assert len(before & picks(quantgate, strategy=strategy, seed=1)) < 25


def test_the_picks_are_the_same_on_any_machine(quantgate):
    """The expected order is worked out with Python's own integers."""
    import xxhash

    def mix(value):
        value = (value + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    ranked = sorted(POOL[:300], key=lambda row: mix(mix(xxhash.xxh3_64_intdigest(row.tobytes()) ^ mix(7))))
    assert picks(quantgate, slice(300), count=9, seed=7, strategy="uniform") == {row[0] for row in ranked[:9]}


def test_copies_of_one_sample_are_picked_in_proportion(quantgate):
    pool = np.concatenate([np.zeros((500, 2), "f"), POOL[1:501]])
    assert 35 <= (quantgate.arrays("sample", dataset=quantgate.npz(x=pool), count=100)["x"][:, 0] == 0).sum() <= 65


def test_exclusion_goes_by_content(quantgate):
    other = quantgate.npz("other", renamed=POOL[:90][::-1].astype("f8"))
    assert picks(quantgate, slice(100), count=10, exclude=other) == set(POOL[90:100, 0])
    halved = quantgate.npz("halved", x=POOL[:90] / 2)
    assert picks(quantgate, slice(100), count=10, exclude=halved, divide_by=2) == set(POOL[90:100, 0] / 2)
    with refused("only 10 samples", "90 were excluded"):
        picks(quantgate, slice(100), count=11, exclude=other)


def test_the_summary_gives_ranges_and_outliers(quantgate):
    x = np.random.default_rng(0).random((50, 4), "f")
    x[17, 2] = 1000
    actual = quantgate.sample(dataset=quantgate.npz(x=x), count=50).summary["inputs"]["x"]
    assert (actual["min"], actual["max"], actual["outliers"]) == (x.min(), 1000, [{"id": 17, "peak": 1000}])
