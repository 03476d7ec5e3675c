"""Sound files, which libsndfile decodes and SoX resamples, as they do for librosa."""

import contextlib
import io
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from airflow_plugin.core.base.errors import InputError
from airflow_plugin.core.base.tools import require_modules
from airflow_plugin.core.base.wording import option
from airflow_plugin.core.data.blocks import Array, Arrays
from airflow_plugin.core.documents.dataset import SoundForm

SET_A_RATE = option("sample_rate", 16000)
AS_THEY_ARE = f"{__name__}:as_they_are"
_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".m4a")


def has_sound_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_sound(content: bytes) -> bool:
    import soundfile

    with contextlib.suppress(soundfile.LibsndfileError):
        return bool(soundfile.info(io.BytesIO(content)).samplerate)
    return False


def as_they_are(samples: Array) -> Arrays:
    """The preprocessing of a model that takes the sound itself."""
    return {"audio": samples}


def features_of(samples: Array, form: SoundForm, name: str) -> Arrays:
    """Make the input of a model from the Hub, with its own feature extractor."""
    extractor = _feature_extractor(json.dumps(form.feature_extractor))
    if len(samples) > getattr(extractor, "n_samples", len(samples)):  # It would drop the rest without a word.
        raise InputError(
            f'"{name}" lasts {len(samples) / form.sample_rate:.1f} s, but the model hears at most '
            f"{extractor.chunk_length} s; cut it into shorter recordings"
        )
    main = extractor.model_input_names[0]
    return {main: np.asarray(extractor(samples, sampling_rate=form.sample_rate)[main][0], np.float32)}


@cache
def _feature_extractor(settings: str) -> Any:
    require_modules("transformers")
    import transformers

    arguments = json.loads(settings)
    kind = str(arguments.pop("feature_extractor_type", None))
    if not (kind.endswith("FeatureExtractor") and hasattr(transformers, kind)):
        raise InputError(f'the model needs the feature extractor "{kind}", which transformers lacks')
    return getattr(transformers, kind)(**arguments)


def read_sound(file: Path | bytes, form: SoundForm, name: str) -> Array:
    """Return float32 from -1 to 1: [frames] if it is mixed down, and otherwise [frames, channels]."""
    import soundfile
    import soxr

    try:
        samples, rate = soundfile.read(
            io.BytesIO(file) if isinstance(file, bytes) else file, dtype="float32", always_2d=True
        )
    except soundfile.LibsndfileError as error:
        raise InputError(f'cannot read "{name}" as WAV, FLAC, Ogg or MP3: {error.error_string}') from None
    if not len(samples):
        raise InputError(f'"{name}" holds no sound; remove it')
    if form.channels == 1:
        samples = samples.mean(axis=1)
    elif samples.shape[1] != form.channels:
        raise InputError(f'channels is {form.channels}, but "{name}" has {samples.shape[1]}')
    return np.asarray(samples if rate == form.sample_rate else soxr.resample(samples, rate, form.sample_rate))


def refuse_sound_that_is_easily_misread(paths: Sequence[Path]) -> None:
    """A function that opens the files itself is trusted only with 16-bit mono at one rate."""
    import soundfile

    rates = set()
    for path in (path for path in paths if has_sound_suffix(path.name)):
        with contextlib.suppress(soundfile.LibsndfileError):  # The function may know more formats.
            found = soundfile.info(path)
            rates.add(found.samplerate)
            is_plain = found.channels == 1 and (found.subtype == "PCM_16" or not found.format.startswith("WAV"))
            if len(rates) > 1 or not is_plain:
                raise InputError(
                    f"{path} has {found.channels} channel{'s' * (found.channels > 1)} of {found.subtype_info} at "
                    f"{found.samplerate:,} Hz, so the files are not all 16-bit mono at one rate. Set the model's rate, "
                    f"as in {SET_A_RATE}, and preprocess gets each file's samples in place of its path"
                )
