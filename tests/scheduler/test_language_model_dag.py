import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_smallest_type_that_passes_is_promoted(site, tiny):
    shutil.copy(tiny.gguf, site.data / "tiny.gguf")
    shutil.copy(tiny.chats, site.data / "chats.jsonl")
    run = site.trigger("nightly_language_model", types=["Q8_0", "Q4_0"], max_drop="kl_divergence=0.001")
    assert run.succeeds()
    smallest, winner = run.xcom("compare")["models"]
    assert (smallest["name"], smallest["accepted"], winner["name"]) == ("Q4_0", False, "Q8_0")
    promoted = Path(run.xcom("promote", "return_value"), "model.gguf")
    assert promoted.read_bytes() == tiny.quantized("Q8_0").read_bytes()
