import shutil

import numpy as np
import pytest
from PIL import Image

from airflow_plugin.core.data.images import recipes
from tests.support.images import encoded, shade, tree
from tests.support.running import refused

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "u1")


@pytest.mark.parametrize("preset", [None, "torchvision"])
def test_images_are_decoded_by_content_to_upright_rgb(preset):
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
        (encoded(halves[..., 0], "AVIF", quality=100), halves[..., :1].repeat(3, 2), 3),
        (encoded(grey.astype("f"), "TIFF"), grey[..., None].repeat(3, 2), 0),
    ]
    for content, expected, tolerance in cases:
        actual = recipes.decode(content, settings)
        assert actual.shape == expected.shape
        assert np.abs(actual.astype(int) - expected).max() <= tolerance


def test_pixels_that_would_turn_black_are_refused_or_noted(quantgate):
    grey = PIXELS[..., 0]
    with refused("holds floats from", ".npz"):
        quantgate.dataset(source=tree(quantgate.folder / "floats", {"a.tif": encoded(grey / np.float32(255), "TIFF")}))
    twelve_bits = tree(quantgate.folder / "sensor", {"a.png": encoded(grey.astype("u2") * 16)})
    assert "almost black" in quantgate.dataset(source=twelve_bits).summary["notes"][0]


def test_the_name_does_not_decide_the_format(quantgate):
    folder = tree(quantgate.folder / "images", {"a.JPEG": encoded(PIXELS), "no_suffix": encoded(PIXELS)})
    np.testing.assert_array_equal(quantgate.arrays("dataset", source=folder)["image"], [PIXELS, PIXELS])


@pytest.mark.parametrize("bad", [b"", encoded(np.tile(PIXELS, (9, 9, 1)), "JPEG")[:-400], encoded(PIXELS)[:-60]])
def test_a_bad_image_is_named_or_skipped_and_counted(quantgate, bad):
    folder = tree(quantgate.folder / "images", {"cat/1.jpg": shade(1), "cat/bad.jpg": bad, "dog/2.jpg": shade(2)})
    with refused("cat/bad.jpg", "skip_bad_images"):
        quantgate.dataset(source=folder)
    summary = quantgate.dataset(source=folder, skip_bad_images=True).summary
    assert (summary["count"], summary["skipped"]) == (2, 1)
    assert "cat/bad.jpg" in summary["notes"][0]
    assert all(
        quantgate.sample(dataset=folder, count=2, seed=seed, skip_bad_images=True).summary["count"] == 2
        for seed in range(4)
    )


def test_an_image_beyond_the_pixel_limit_is_refused_from_its_header(quantgate):
    folder = tree(quantgate.folder / "images", {"huge.png": encoded(Image.new("1", (13_000, 13_000)))})
    with refused("13,000 × 13,000", "150,000,000"):
        quantgate.dataset(source=folder)


@pytest.mark.slow
def test_the_presets_match_their_references_on_real_photos(quantgate, reference_data):
    import tensorflow as tf

    (folder := quantgate.folder / "photos").mkdir()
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
        actual = quantgate.arrays("dataset", source=folder, preset=preset)["image"]
        assert (
            max(np.abs(image - reference(path)).max() for image, path in zip(actual, paths, strict=True)) <= tolerance
        )


@pytest.mark.slow
@pytest.mark.parametrize(("height", "width", "size"), [(375, 500, 224), (50, 31, 96), (333, 97, 32)])
def test_the_tensorflow_resize_matches_at_other_scales(height, width, size):
    import tensorflow as tf

    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), "u1")
    sides = np.array([height, width], "f")
    high, wide = (sides * (np.float32(int(size * 256 / 224)) / sides.min())).astype(int)
    expected = tf.compat.v1.image.resize(pixels, [high, wide])[(high - size) // 2 :, (wide - size) // 2 :][:size, :size]
    np.testing.assert_allclose(
        recipes.fit_to_frame(pixels, recipes.with_preset_defaults(recipes.Preprocessing(image_size=size))),
        expected,
        atol=0.02,
    )
