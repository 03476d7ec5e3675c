import numpy as np

from tests.support.images import encoded, tree
from tests.support.running import refused

X = np.arange(2000, dtype="f")[:, np.newaxis]


def sides(quantgate, source, **options):
    arrays = [quantgate.arrays("dataset", source=source, split=side, **options) for side in ("tuning", "evaluation")]
    return [set(side["x"].ravel().tolist()) for side in arrays]


def test_every_sample_falls_to_one_side_and_stays_there_when_the_set_grows(quantgate):
    tuning, evaluation = sides(quantgate, quantgate.npz(x=X))
    assert (tuning | evaluation, tuning & evaluation) == (set(range(2000)), set())
    assert 540 < len(tuning) < 660
    assert sides(quantgate, quantgate.npz("fewer", x=X[:1000][::-1]))[0] == tuning & set(range(1000))
    assert sides(quantgate, quantgate.npz(x=X), seed=1)[0] != tuning
    assert 940 < len(sides(quantgate, quantgate.npz(x=X), tuning_share="50%")[0]) < 1060


def test_a_group_is_never_cut_and_a_sample_in_groups_of_both_sides_is_not_tuned_on(quantgate):
    x = np.where(X % 20 == 0, 0, X)  # Each video starts with the same black frame.
    videos = (np.arange(2000) // 20).astype(str)
    tuning, evaluation = sides(quantgate, quantgate.npz(x=x, video=videos), group_by="video")
    assert (0 in tuning, 0 in evaluation) == (False, True)
    assert not {value // 20 for value in tuning} & {value // 20 for value in evaluation - {0}}


def test_photos_keep_their_labels(quantgate):
    files = {f"{grey % 2}/{grey}.png": encoded(np.full((4, 4), grey, "u1")) for grey in range(40)}
    tree(quantgate.folder / "photos", files)
    arrays = quantgate.arrays("dataset", source=quantgate.folder / "photos", split="tuning")
    assert 0 < len(arrays["label"]) < 40
    assert (arrays["image"][:, 0, 0, 0] % 2).tolist() == arrays["label"].tolist()


def test_a_split_that_cannot_be_made_is_refused(quantgate):
    source = quantgate.npz(x=X, video=np.zeros(2000, int))
    with refused("none of the 1 groups", "tuning_share"):
        sides(quantgate, source, group_by="video")
    with refused('group_by is "camera"', '"video"'):
        sides(quantgate, source, group_by="camera")
    with refused("need split"):
        quantgate.dataset(source=source, group_by="video")


def test_a_sample_that_is_prepared_to_the_values_of_a_judged_one_is_not_tuned_on(quantgate):
    """Each picture is saved twice, in files that differ."""
    pictures = [np.full((4, 4), grey, "u1") for grey in range(60)]
    files = {f"{grey}.png": encoded(picture) for grey, picture in enumerate(pictures)}
    tree(quantgate.folder / "photos", files | {f"again {name}": content + b"\0" for name, content in files.items()})
    tuning, evaluation = (
        set(quantgate.arrays("dataset", source=quantgate.folder / "photos", split=side)["image"].ravel().tolist())
        for side in ("tuning", "evaluation")
    )
    assert tuning
    assert (tuning | evaluation, tuning & evaluation) == (set(range(60)), set())
