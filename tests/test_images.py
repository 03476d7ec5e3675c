import io
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from airflow_plugin.core.data import recipes
from airflow_plugin.core.data.class_lists import read_classes
from airflow_plugin.core.data.label_tables import read_label_table
from airflow_plugin.core.data.labels import number_named_labels
from airflow_plugin.core.data.protobuf.tensorflow_messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.record_framing import frame_record
from tests.support.running import refused, stored

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "u1")


def encoded(image, kind="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def shade(value):
    return encoded(np.full((6, 8, 3), value, "u1"))


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def classes(qg, names, folder="images"):
    return tree(qg.folder / folder, {f"{name}/a.png": shade(number) for number, name in enumerate(names)})


def labels_by_shade(found):
    return found["label"][np.argsort(found["image"][:, 0, 0, 0])].tolist()


@pytest.mark.parametrize("preset", [None, "torchvision"])
def test_d3_images_are_decoded_by_content_to_upright_rgb(preset):
    settings, grey = recipes.Preprocessing(preset=preset), PIXELS[..., 0]
    turned = Image.Exif()
    turned[0x0112] = 6
    halves = np.kron(np.array([[[255, 0, 0], [0, 0, 255]]], "u1"), np.ones((16, 16, 1), "u1"))
    cases = [
        (encoded(PIXELS), PIXELS, 0),
        (encoded(grey), grey[..., None].repeat(3, 2), 0),
        (encoded(np.dstack([PIXELS, grey])), PIXELS, 0),
        (encoded(grey.astype("u2") * 257), grey[..., None].repeat(3, 2), 0),
        (encoded(Image.fromarray(halves).convert("P")), halves, 0),
        (encoded(Image.fromarray(halves).convert("CMYK"), "JPEG", quality=100), halves, 3),
        (encoded(halves[..., 0], "JPEG", quality=95), halves[..., :1].repeat(3, 2), 3),
        (encoded(halves, "JPEG", quality=100, subsampling=0, exif=turned), np.rot90(halves, -1), 3),
    ]
    for content, expected, tolerance in cases:
        found = recipes.decode(content, settings)
        assert found.shape == expected.shape
        assert np.abs(found.astype(int) - expected).max() <= tolerance


def test_d3_the_name_does_not_decide_the_format(qg):
    folder = tree(qg.folder / "images", {"a.JPEG": encoded(PIXELS), "no_suffix": encoded(PIXELS)})
    np.testing.assert_array_equal(qg.arrays("dataset", source=folder)["image"], [PIXELS, PIXELS])


@pytest.mark.parametrize("bad", [b"", encoded(np.tile(PIXELS, (9, 9, 1)), "JPEG")[:-400], encoded(PIXELS)[:-60]])
def test_d4_a_bad_image_is_named_or_skipped_and_counted(qg, bad):
    folder = tree(qg.folder / "images", {"cat/1.jpg": shade(1), "cat/bad.jpg": bad, "dog/2.jpg": shade(2)})
    with refused("cat/bad.jpg", "skip_bad_images"):
        qg.dataset(source=folder)
    summary = qg.dataset(source=folder, skip_bad_images=True).summary
    assert (summary["count"], summary["skipped"]) == (2, 1) and "cat/bad.jpg" in summary["notes"][0]
    assert all(
        qg.sample(dataset=folder, count=2, seed=seed, skip_bad_images=True).summary["count"] == 2 for seed in range(4)
    )


def test_an_image_beyond_the_pixel_limit_is_refused_from_its_header(qg):
    folder = tree(qg.folder / "images", {"huge.png": encoded(Image.new("1", (13_000, 13_000)))})
    with refused("13,000 × 13,000", "150,000,000"):
        qg.dataset(source=folder)


def test_d5_clutter_shifts_no_label(qg):
    clutter = [".ipynb_checkpoints/a.png", "__MACOSX/cat/._a.png", ".DS_Store", "cat/Thumbs.db", "cat/._a.png"]
    folder = tree(classes(qg, ["cat", "dog"]), dict.fromkeys(clutter, shade(9)) | {"README": b"hi", "about/a.md": b"#"})
    assert labels_by_shade(qg.arrays("dataset", source=folder)) == [0, 1]


def test_d6_labels_follow_the_numbers_or_the_class_list(qg):
    numbered = classes(qg, [n for n in range(12) if n != 5], "numbered")
    assert labels_by_shade(qg.arrays("dataset", source=numbered)) == [n for n in range(12) if n != 5]
    (listing := qg.folder / "list.txt").write_text("n3 zebra\nn1 cat, house cat\nn2 dog\n")
    subset = classes(qg, ["n1", "n3"], "subset")
    assert labels_by_shade(qg.arrays("dataset", source=subset, classes=listing)) == [1, 0]
    with refused('"bird"', "class list lacks"):
        qg.dataset(source=classes(qg, ["n1", "bird"], "strange"), classes=listing)


def test_d6_the_class_map_is_stored_shared_and_checked(qg):
    whole = qg.dataset(source=classes(qg, ["ant", "bee", "cat"], "whole"))
    assert stored(whole, "dataset.json")["description"]["classes"] == ["ant", "bee", "cat"]
    part = tree(qg.folder / "part", {"ant/a.png": shade(20), "cat/a.png": shade(21)})
    assert labels_by_shade(qg.arrays("sample", dataset=part, count=2, like=whole)) == [0, 2]
    with refused("class maps", '"cat" against "bee"'):
        qg.sample(dataset=qg.dataset(source=part), count=1, exclude=whole)
    scores = qg.npz(y=np.eye(2, 3, dtype="f"))
    with refused("2 classes", "3 scores"):
        qg.evaluate(reference=scores, candidate=scores, dataset=part)


def test_a_folder_of_splits_or_of_mixed_depth_is_refused(qg):
    with refused('"train", "val"'):
        qg.dataset(source=classes(qg, ["train/cat", "val/cat"], "splits"))
    with refused("loose.png"):
        qg.dataset(source=tree(classes(qg, ["cat", "dog"]), {"loose.png": shade(3)}))


@pytest.mark.parametrize(
    "content",
    [
        "cat\ndög\nsea lion\n".encode(),
        "\ufeffcat\r\n\r\n dög \r\nsea lion".encode(),
        "class\ncat\ndög\nsea lion\n\n".encode("cp1252"),
        "cat\ndög\nsea lion\n".encode("utf-16"),
        unicodedata.normalize("NFD", "cat;dög;sea lion").encode(),
        "cat;\ndög;\nsea lion;\n".encode(),
        "index;name\n2;sea lion\n0;cat\n1;dög\n".encode(),
        '"cat",0\n"dög",1\n"sea lion",2\n'.encode(),
        "Our classes\n\nid,name,note\n0,cat,a\n1,dög,\n2,sea lion,b\n".encode(),
        "0 cat\n1 dög\n2 sea lion\n".encode(),
    ],
)
def test_d7_class_lists(tmp_path, content):
    assert read_classes(tree(tmp_path, {"list": content}) / "list") == ["cat", "dög", "sea lion"]


@pytest.mark.parametrize(
    "text",
    [
        "0.png,1\n1.png,1\nsub/2.png,0\n",
        "\ufefffile;label\r\n\r\n1.png;1\r\n0.png;1\r\nsub\\2.png;0\r\n",
        "Labels of May\n\nlabel\tfile\tnote\n1\t./0.png\tx\n1\t1.png\t\n0\t2.png\ty\n",
        ",file,y\n0,0.png,1\n1,1.png,1\n2,sub/2.png,0\n",
        "id,label\n0,1\n1,1\n2,0\n",
        "0.png 1\n1.png 1\nsub/2.png 0",
    ],
)
def test_d7_label_tables(tmp_path, text):
    table = tree(tmp_path, {"table": text.encode()}) / "table"
    assert read_label_table(table, ["0.png", "1.png", "sub/2.png"]) == ["1", "1", "0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,cat\n", 'no label for "b.png"'),
        ("a.png,cat\nb.png,dog\nc.png,cat\n", 'line 3: there is no image "c.png"'),
        ("a.png,cat\nb.png,dog\na.png,dog\n", 'both "cat" and "dog"'),
        ("a.png,cat,x\nb.png,dog,y\n", "2 columns"),
    ],
)
def test_a_label_table_that_does_not_match_the_folder_is_refused(tmp_path, text, cause):
    with refused(cause):
        read_label_table(tree(tmp_path, {"table": text.encode()}) / "table", ["a.png", "b.png"])


def test_a_slip_in_a_label_does_not_become_a_class():
    assert number_named_labels("table", ["0", "1.1E+01", "\uff12", "3.0"], None)[0].tolist() == [0, 11, 2, 3]
    with refused('"n/a"'):
        number_named_labels("table", ["0", "1", "2", "n/a"], None)
    with refused('"Cat" and "cat"'):
        number_named_labels("table", ["Cat", "cat", "dog"], None)
    assert number_named_labels("table", ["Cat", "cat", "dog"], ["dog", "cat"])[0].tolist() == [1, 1, 0]


def test_a_flat_folder_with_and_without_labels(qg):
    folder = tree(qg.folder / "flat", {"a.png": shade(0), "b.png": shade(1)})
    assert "label" not in qg.arrays("dataset", source=folder)
    tree(folder, {"labels.csv": b"file,label\nb.png,cat\na.png,dog\n"})
    assert labels_by_shade(qg.arrays("dataset", source=folder)) == [1, 0]


def shards(qg, image="image/encoded", label="image/class/label"):
    def record(value):
        example = TENSORFLOW_MESSAGES.Example()
        example.features.feature[image].bytes_list.value.append(shade(value))
        example.features.feature[label].int64_list.value.append(value)
        return frame_record(example.SerializeToString())

    parts = {"validation-00000-of-00002": [1, 2], "validation-00001-of-00002": [3], "train-00000-of-00001": [9]}
    return tree(qg.folder / "records", {name: b"".join(map(record, values)) for name, values in parts.items()})


def test_imagenet_shards_by_prefix_glob_and_folder(qg):
    folder = shards(qg)
    for source in (folder / "validation", folder / "validation-*"):
        assert qg.arrays("dataset", source=source, label_offset=-1)["label"].tolist() == [0, 1, 2]
    with refused('"train", "validation"'):
        qg.dataset(source=folder)
    (folder / "train-00000-of-00001").unlink()
    assert "label_offset" in qg.dataset(source=folder).summary["notes"][0]
    (folder / "validation-00001-of-00002").unlink()
    with refused("1 of 2 shards"):
        qg.dataset(source=folder)


def test_imagenet_shards_with_other_feature_names(qg):
    source = shards(qg, "jpeg", "class") / "validation"
    with refused("image_feature"):
        qg.dataset(source=source)
    assert qg.arrays("dataset", source=source, image_feature="jpeg", label_feature="class")["label"].tolist() == [
        1,
        2,
        3,
    ]


def test_sampling_decodes_only_its_picks_and_shares_the_preprocessing(qg, monkeypatch):
    pool = tree(qg.folder / "pool", {f"{n % 4}/{n}.png": shade(n) for n in range(200)})
    like = qg.dataset(source=classes(qg, range(4)), preset="torchvision", image_size=4, mean=[0], std=[2])
    decoded, decode = [], recipes.decode
    monkeypatch.setattr(recipes, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    found = qg.arrays("sample", dataset=pool, count=12, like=like, exclude=like)
    assert (len(decoded), found["image"].shape) == (12, (12, 3, 4, 4))
    shades = np.rint(found["image"][:, 0, 0, 0] * 2 * 255)
    assert shades.min() >= 4 and (shades % 4).tolist() == found["label"].tolist()


@pytest.mark.slow
def test_the_presets_match_their_references_on_real_photos(qg, reference_data):
    import tensorflow as tf

    (folder := qg.folder / "photos").mkdir()
    paths = sorted(shutil.copy(path, folder) for path in (reference_data / "imagenet-500").rglob("*.JPEG"))
    assert len(paths) == 500

    def by_tensorflow(path):
        image = tf.io.decode_jpeg(tf.io.read_file(path), 3, dct_method="INTEGER_FAST")
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        height, width = tf.cast(sides * (256 / tf.reduce_min(sides)), tf.int32).numpy()
        image = tf.compat.v1.image.resize(image, [height, width], "bilinear", align_corners=False)
        return image[(height - 224) // 2 :, (width - 224) // 2 :][:224, :224].numpy()

    def by_pillow(path):
        image = Image.open(path).convert("RGB")
        width, height = (int(256 * side / min(image.size)) for side in image.size)
        top, left = round((height - 224) / 2), round((width - 224) / 2)
        pixels = np.asarray(image.resize((width, height), Image.BILINEAR))[top : top + 224, left : left + 224]
        return ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)

    for preset, reference, tolerance in (("tensorflow", by_tensorflow, 0.02), ("torchvision", by_pillow, 1e-5)):
        found = qg.arrays("dataset", source=folder, preset=preset)["image"]
        assert max(np.abs(image - reference(path)).max() for image, path in zip(found, paths, strict=True)) <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("height", "width", "size"), [(375, 500, 224), (50, 31, 96), (333, 97, 32)])
def test_the_tensorflow_resize_matches_at_other_scales(height, width, size):
    import tensorflow as tf

    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), "u1")
    sides = np.array([height, width], "f")
    high, wide = (sides * (np.float32(int(size * 256 / 224)) / sides.min())).astype(int)
    expected = tf.compat.v1.image.resize(pixels, [high, wide])[(high - size) // 2 :, (wide - size) // 2 :][:size, :size]
    np.testing.assert_allclose(
        recipes.crop(pixels, recipes.with_preset_defaults(recipes.Preprocessing(image_size=size))), expected, atol=0.02
    )
