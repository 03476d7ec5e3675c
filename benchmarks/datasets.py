"""Reading records and preparing JPEGs against tf.data, and how time and memory grow."""

import numpy as np
import tensorflow as tf
from PIL import Image

from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.data.blocks import Block
from airflow_plugin.core.data.images.encoded import Decoding
from airflow_plugin.core.data.images.recipes import with_preset_defaults
from airflow_plugin.core.data.opening import Hints, recognise
from airflow_plugin.core.data.sources.tensor_records import write_tensor_records
from airflow_plugin.core.documents.dataset import Preprocessing
from benchmarks.measuring import DATA, in_turn, middle, quantgate, ratio, report, seconds


def write_records(path, x):
    with path.open("wb") as file:
        write_tensor_records(file, [Block({"x": x}, np.arange(len(x)))])
    return path


def drain(blocks):
    return sum(len(block) for block in blocks)


def read_records(folder, name, x):
    path = write_records(folder / "rows.tfrec", x)

    def parse(record):
        return tf.io.parse_tensor(
            tf.io.parse_single_example(record, {"x": tf.io.FixedLenFeature([], tf.string)})["x"], x.dtype
        )

    records = tf.data.TFRecordDataset(str(path))
    batch = 256 if x[0].nbytes < 10_000 else 8
    pipelines = {
        "one by one": records.map(parse),
        "batched": records.map(parse).batch(batch).prefetch(2),
        "parallel and batched": records.map(parse, tf.data.AUTOTUNE).batch(batch).prefetch(2),
    }
    times = in_turn(
        own=lambda: seconds(lambda: drain(recognise(path, Hints(None)).read())),
        **{
            name: lambda rows=rows: seconds(lambda: drain(rows.as_numpy_iterator())) for name, rows in pipelines.items()
        },
    )
    against = ", ".join(f"{ratio(times[kind], times['own'])} tf.data {kind}" for kind in pipelines)
    report(f"{name} records: {len(x) / middle(times['own']):,.0f} a second, {against}")


def prepare_photos(folder, shorter):
    if not (photos := sorted((DATA / "imagenet-500").rglob("*.JPEG"))):
        return report("JPEGs: skipped, since the reference data is absent")
    (images := folder / f"photos-{shorter}").mkdir()
    for number, path in enumerate(photos):
        photo = Image.open(path).convert("RGB")
        photo.resize([side * shorter // min(photo.size) for side in photo.size]).save(
            images / f"{number}.jpg", quality=90
        )
        for copy in range(7):
            (images / f"{number}-{copy}.jpg").symlink_to(f"{number}.jpg")

    def prepare(path):
        image = tf.io.decode_jpeg(tf.io.read_file(path), 3, dct_method="INTEGER_FAST")
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        size = tf.cast(sides * (256 / tf.reduce_min(sides)), tf.int32)
        return tf.slice(
            tf.compat.v1.image.resize(image, size), [(size[0] - 224) // 2, (size[1] - 224) // 2, 0], [224, 224, 3]
        )

    rows = (
        tf.data.Dataset.from_tensor_slices(list(map(str, images.iterdir())))
        .map(prepare, tf.data.AUTOTUNE)
        .batch(8)
        .prefetch(2)
    )
    hints = Hints(
        lambda: Decoding(with_preset_defaults(Preprocessing(preset="tensorflow")), usable_cores().number, False, print)
    )
    times = in_turn(
        own=lambda: seconds(lambda: drain(recognise(images, hints).read())),
        rival=lambda: seconds(lambda: drain(rows.as_numpy_iterator())),
    )
    report(
        f"JPEGs with a shorter side of {shorter}: {4000 / middle(times['own']):,.0f} a second, "
        f"{ratio(times['rival'], times['own'])} parallel tf.data"
    )


def run(folder):
    random = np.random.default_rng(0)
    read_records(folder, "640-byte", random.integers(-128, 128, (100_000, 640), "i1"))
    read_records(folder, "224×224×3 float", random.random((1500, 224, 224, 3), "f"))
    for shorter in (256, 375):
        prepare_photos(folder, shorter)
    for count in (100_000, 1_000_000):
        np.savez(folder / "small.npz", x=random.integers(-128, 128, (count, 640), "i1"), label=np.arange(count) % 10)
        measured = quantgate("dataset", "--source", folder / "small.npz", memory=True)
        picked = quantgate("sample", "--dataset", folder / "small.npz", "--count", 1000, memory=True)
        report(
            f"{count:,} samples of 640 bytes: dataset {measured.seconds:.1f} s and {measured.megabytes:.0f} MB, "
            f"sample {picked.seconds:.1f} s and {picked.megabytes:.0f} MB"
        )
    np.savez(folder / "large.npz", x=np.broadcast_to(random.random((224, 224, 3), "f"), (6000, 224, 224, 3)))
    measured = quantgate("dataset", "--source", folder / "large.npz", memory=True)
    report(f"a dataset of 3.6 GB: {measured.seconds:.1f} s and {measured.megabytes:.0f} MB")
