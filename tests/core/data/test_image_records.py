from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES
from airflow_plugin.core.data.record_framing import frame_record
from tests.support.images import shade, tree
from tests.support.running import refused


def shards(quantgate, image="image/encoded", label="image/class/label"):
    def record(value):
        example = TENSORFLOW_MESSAGES.Example()
        example.features.feature[image].bytes_list.value.append(shade(value))
        example.features.feature[label].int64_list.value.append(value)
        return frame_record(example.SerializeToString())

    parts = {"validation-00000-of-00002": [1, 2], "validation-00001-of-00002": [3], "train-00000-of-00001": [9]}
    return tree(quantgate.folder / "records", {name: b"".join(map(record, values)) for name, values in parts.items()})


def test_imagenet_shards_are_found_by_prefix_glob_or_folder_and_must_be_complete(quantgate):
    folder = shards(quantgate)
    for source in (folder / "validation", folder / "validation-*"):
        assert quantgate.arrays("dataset", source=source, label_offset=-1)["label"].tolist() == [0, 1, 2]
    with refused('"train", "validation"'):
        quantgate.dataset(source=folder)
    (folder / "train-00000-of-00001").unlink()
    assert "label_offset" in quantgate.dataset(source=folder).summary["notes"][0]
    (folder / "validation-00001-of-00002").unlink()
    with refused("1 of 2 shards"):
        quantgate.dataset(source=folder)


def test_imagenet_shards_may_have_other_feature_names(quantgate):
    source = shards(quantgate, "jpeg", "class") / "validation"
    with refused("image_feature"):
        quantgate.dataset(source=source)
    assert quantgate.arrays("dataset", source=source, image_feature="jpeg", label_feature="class")[
        "label"
    ].tolist() == [
        1,
        2,
        3,
    ]
