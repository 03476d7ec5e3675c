import numpy as np

from airflow_plugin.core.data.images import recipes
from tests.support.images import shade, tree
from tests.support.running import refused, stored


def classes(quantgate, names, folder="images"):
    return tree(quantgate.folder / folder, {f"{name}/a.png": shade(number) for number, name in enumerate(names)})


def labels_by_shade(actual):
    return actual["label"][np.argsort(actual["image"][:, 0, 0, 0])].tolist()


def test_clutter_shifts_no_label(quantgate):
    clutter = [".ipynb_checkpoints/a.png", "__MACOSX/cat/._a.png", ".DS_Store", "cat/Thumbs.db", "cat/._a.png"]
    folder = tree(
        classes(quantgate, ["cat", "dog"]), dict.fromkeys(clutter, shade(9)) | {"README": b"hi", "about/a.md": b"#"}
    )
    assert labels_by_shade(quantgate.arrays("dataset", source=folder)) == [0, 1]


def test_labels_follow_the_numbers_or_the_class_list(quantgate):
    numbered = classes(quantgate, [n for n in range(12) if n != 5], "numbered")
    assert labels_by_shade(quantgate.arrays("dataset", source=numbered)) == [n for n in range(12) if n != 5]
    (listing := quantgate.folder / "list.txt").write_text("n3 zebra\nn1 cat, house cat\nn2 dog\n")
    subset = classes(quantgate, ["n1", "n3"], "subset")
    assert labels_by_shade(quantgate.arrays("dataset", source=subset, classes=listing)) == [1, 0]
    with refused('"bird"', "class list lacks"):
        quantgate.dataset(source=classes(quantgate, ["n1", "bird"], "strange"), classes=listing)


def test_the_class_map_is_stored_shared_and_checked(quantgate):
    whole = quantgate.dataset(source=classes(quantgate, ["ant", "bee", "cat"], "whole"))
    assert stored(whole, "dataset.json")["description"]["classes"] == ["ant", "bee", "cat"]
    part = tree(quantgate.folder / "part", {"ant/a.png": shade(20), "cat/a.png": shade(21)})
    assert labels_by_shade(quantgate.arrays("sample", dataset=part, count=2, like=whole)) == [0, 2]
    with refused("class maps", '"cat" against "bee"'):
        quantgate.sample(dataset=quantgate.dataset(source=part), count=1, exclude=whole)
    scores = quantgate.npz(y=np.eye(2, 3, dtype="f"))
    with refused("2 classes", "3 scores"):
        quantgate.evaluate(reference=scores, candidate=scores, dataset=part)


def test_a_folder_of_splits_or_of_mixed_depth_is_refused(quantgate):
    with refused('"train", "val"'):
        quantgate.dataset(source=classes(quantgate, ["train/cat", "val/cat"], "splits"))
    with refused("loose.png"):
        quantgate.dataset(source=tree(classes(quantgate, ["cat", "dog"]), {"loose.png": shade(3)}))


def test_a_flat_folder_has_labels_only_with_a_label_table(quantgate):
    folder = tree(quantgate.folder / "flat", {"a.png": shade(0), "b.png": shade(1)})
    assert "label" not in quantgate.arrays("dataset", source=folder)
    tree(folder, {"labels.csv": b"file,label\nb.png,cat\na.png,dog\n"})
    assert labels_by_shade(quantgate.arrays("dataset", source=folder)) == [1, 0]


def test_sampling_decodes_only_its_picks_and_shares_the_preprocessing(quantgate, monkeypatch):
    pool = tree(quantgate.folder / "pool", {f"{n % 4}/{n}.png": shade(n) for n in range(200)})
    like = quantgate.dataset(source=classes(quantgate, range(4)), preset="torchvision", image_size=4, mean=[0], std=[2])
    decoded, decode = [], recipes.decode
    monkeypatch.setattr(recipes, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    actual = quantgate.arrays("sample", dataset=pool, count=12, like=like, exclude=like)
    assert (len(decoded), actual["image"].shape) == (12, (12, 3, 4, 4))
    shades = np.rint(actual["image"][:, 0, 0, 0] * 2 * 255)
    assert shades.min() >= 4
    assert (shades % 4).tolist() == actual["label"].tolist()


def test_the_folders_of_a_detectors_calibration_photos_are_not_held_to_its_classes(quantgate):
    photos = tree(quantgate.folder / "photos", {"a.png": shade(1)})
    labels = tree(quantgate.folder / "labels", {"a.txt": b"0 0.5 0.5 0.2 0.2", "classes.txt": b"car\nvan\n"})
    dataset = quantgate.dataset(source=photos, labels=labels)
    pool = tree(quantgate.folder / "pool", {"monday/b.png": shade(2), "tuesday/c.png": shade(3)})
    assert quantgate.sample(dataset=pool, count=2, like=dataset, exclude=dataset).summary["count"] == 2
