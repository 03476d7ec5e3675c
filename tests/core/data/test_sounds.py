"""One sound gives the same samples in every format, rate and number of channels."""

import io

import numpy as np
import pandas as pd
import pytest
import soundfile

from tests.support.images import tree
from tests.support.running import refused

FORMS = {
    "0/mono.wav": (16_000, 1, "PCM_16"),
    "0/stereo.wav": (16_000, 2, "PCM_16"),
    "0/24 bits.wav": (16_000, 1, "PCM_24"),
    "1/fast.wav": (48_000, 1, "PCM_16"),
    "1/disc.flac": (44_100, 2, "PCM_16"),
    "1/web.ogg": (22_050, 1, "VORBIS"),
}


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 1000 * np.arange(rate // 5) / rate)


def encoded(name):
    """Two channels differ in loudness, and their mean is the tone."""
    rate, channels, kind = FORMS[name]
    samples = tone(rate)[:, None] * ([1] if channels == 1 else [0.5, 1.5])
    soundfile.write(file := io.BytesIO(), samples, rate, kind, format=name.rpartition(".")[2])
    return file.getvalue()


def clips(quantgate, *names):
    return tree(quantgate.folder / "clips", {name: encoded(name) for name in names or FORMS})


def middle(sound):
    return {"audio": sound[1000:2000]}


def size_of(path):
    return {"size": np.float32([path.stat().st_size])}


def test_every_form_gives_the_same_tone_also_to_a_function_a_pool_and_from_a_table(quantgate):
    source, own = clips(quantgate), {"preprocess": f"{__name__}:middle", "workers": 1}
    table = pd.DataFrame({"audio": [{"bytes": encoded(name)} for name in FORMS]})
    table.to_parquet(quantgate.folder / "clips.parquet")
    like = quantgate.dataset(source=source, sample_rate=16_000, workers=1)
    whole = quantgate.arrays("sample", dataset=source, like=like, count=6, workers=1)
    assert (whole["audio"].shape, sorted(whole["label"])) == ((6, 3200), [0, 0, 0, 1, 1, 1])
    for given in (source, quantgate.folder / "clips.parquet"):
        found = quantgate.arrays("dataset", source=given, sample_rate=16_000, **own)["audio"]
        np.testing.assert_allclose(found, [tone(16_000)[1000:2000]] * 6, atol=0.05)  # Ogg is lossy.


def test_channels_can_be_kept_apart(quantgate):
    found = quantgate.arrays("dataset", source=clips(quantgate, "0/stereo.wav"), sample_rate=16_000, channels=2)
    np.testing.assert_allclose(found["audio"][0], tone(16_000)[:, None] * [0.5, 1.5], atol=1e-4)


@pytest.mark.parametrize("odd", ["0/stereo.wav", "0/24 bits.wav", "1/fast.wav"])
def test_a_function_gets_no_path_of_a_file_that_it_could_misread(quantgate, odd):
    own = {"preprocess": f"{__name__}:size_of", "workers": 1}
    assert quantgate.dataset(source=clips(quantgate, "0/mono.wav"), **own).summary["count"] == 1
    with refused(odd, "--sample-rate 16000"):
        quantgate.dataset(source=clips(quantgate, odd), **own)


def test_a_missing_rate_and_a_damaged_file_are_named(quantgate):
    with refused("holds sound", "--sample-rate 16000"):
        quantgate.dataset(source=clips(quantgate, "0/mono.wav"))
    with refused('cannot read "0/cut.wav"'):
        quantgate.dataset(source=tree(quantgate.folder / "clips", {"0/cut.wav": b"RIFF"}), sample_rate=8000, workers=1)
