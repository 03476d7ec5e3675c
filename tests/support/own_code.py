"""Functions as a DAG's author would write them, for `preprocess` and `decoder`."""

import os
import wave

import numpy as np

RATE = 16_000


def write_sound(path, random, is_faulty):
    """Write half a second of a machine's hum, with a whine if it is faulty."""
    time = np.arange(RATE // 2) / RATE
    sound = 0.01 * np.convolve(random.normal(size=len(time)), np.ones(4) / 4, "same") * random.uniform(0.8, 1.2)
    sound += is_faulty * random.uniform(0, 0.02) * np.sin(2 * np.pi * random.uniform(1000, 6000) * time)
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())


def samples_of(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


def log_mel_windows(sound):
    """Cut a sound into the windows that MLPerf Tiny's anomaly detector takes: 5 frames of 128 mel bands."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, 1024)[::512] * np.hanning(1024)
    edges = 700 * (np.geomspace(1, 1 + RATE / 1400, 130) - 1)
    bands = np.array([np.interp(np.fft.rfftfreq(1024, 1 / RATE), edges[n : n + 3], [0, 1, 0]) for n in range(128)])
    levels = 10 * np.log10(np.abs(np.fft.rfft(frames)) ** 2 @ (2 * bands / (edges[2:] - edges[:-2])[:, None]).T + 1e-9)
    return [{"input": levels[start : start + 5].ravel().astype("f")} for start in range(0, len(levels) - 4, 3)]


def letters(row):
    return {"ids": np.frombuffer(row["text"].ljust(6).encode(), "u1").astype("i4"), "process": np.float32(os.getpid())}


def not_arrays(row):
    return row["text"]


def fastest_det(outputs):
    """Decode FastestDet's head into boxes in shares of the image, with suppression within each class."""
    import cv2

    (head,) = (output.reshape(85, -1) for output in outputs.values())
    row, column = np.divmod(np.arange(22 * 22), 22)
    centres = np.column_stack([column + np.tanh(head[1]), row + np.tanh(head[2])]) / 22
    sizes, classes = 1 / (1 + np.exp(-head[3:5].T)), head[5:].argmax(0)
    scores = head[0] ** 0.6 * head[5:].max(0) ** 0.4
    kept = cv2.dnn.NMSBoxesBatched(np.hstack([centres - sizes / 2, sizes]), scores, classes, 0.01, 0.45)[:100]
    return np.column_stack([centres - sizes / 2, centres + sizes / 2, scores, classes])[np.array(kept, int)]


def letters_of_any_length(row):
    ids = np.frombuffer(row["text"].encode(), "u1").astype("i8")
    return {"ids": ids, "shift": np.ones_like(ids)}
