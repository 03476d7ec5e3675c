import numpy as np

from tests.support.running import refused

X = np.arange(4000, dtype="f").reshape(-1, 4)


def test_paths_from_a_run_must_stay_under_the_roots(quantgate):
    (root := quantgate.folder / "data").mkdir()
    secret, _ = quantgate.npz("secret", x=X), quantgate.npz("data/fine", x=X)
    (root / "link.npz").symlink_to(secret)
    (root / "folder").mkdir()
    (root / "folder" / "inner.npz").symlink_to(secret)
    (quantgate.folder / "data2").mkdir()
    outside = [
        secret,
        root / ".." / "secret.npz",
        root / "link.npz",
        root / "folder",
        root / "l*.npz",
        quantgate.npz("data2/x", x=X),
    ]
    for path in (*outside, f"file://{secret}", "memory://elsewhere/x.npz", quantgate.folder / "absent.npz"):
        with refused("configured roots"):
            quantgate.dataset(source=path, untrusted=["source"])
    assert quantgate.dataset(source=root / "fine.npz", untrusted=["source"]).summary["count"] == 1000
    with refused("DAG's author"):
        quantgate.evaluate(reference=secret, candidate=secret, metric="os:system", untrusted=["metric"])
