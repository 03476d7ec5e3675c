import numpy as np
import pytest

from tests.support.running import bare_outputs, refused

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("count", [2, 7])
def test_shards_join_to_the_whole_recording_without_a_copy(quantgate, zoo, prepared, count):
    x = np.random.default_rng(0).normal(size=(600, 4)).astype("f")
    dataset = quantgate.dataset(source=quantgate.npz(x=x)) if prepared else quantgate.npz(x=x)
    shards = [
        quantgate.record(model=zoo.dense(), dataset=dataset, shard_count=count, shard_index=n) for n in range(count)
    ]
    np.testing.assert_array_equal(quantgate.arrays("join", shards=shards[::-1])["y"], bare_outputs(zoo.dense(), x))
    assert list(quantgate.join(shards=shards).artifact.manifest.files) == ["recording.json"]
    with refused("each of the"):
        quantgate.join(shards=shards[1:])
    with refused("different models"):
        quantgate.join(
            shards=[quantgate.record(model=zoo.dense(bias=1.0), dataset=dataset, shard_count=count), *shards[1:]]
        )
