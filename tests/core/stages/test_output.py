import numpy as np

from tests.support.running import refused

X = np.arange(4000, dtype="f").reshape(-1, 4)


def test_an_output_never_replaces_an_input_or_is_left_half_written(quantgate):
    with refused("same file"):
        quantgate.dataset(source=quantgate.npz(x=X), divide_by=2, output=quantgate.folder / "data.npz")
    with refused(".npz or"):
        quantgate.dataset(source=quantgate.npz(x=X), output=quantgate.folder / "data.csv")
