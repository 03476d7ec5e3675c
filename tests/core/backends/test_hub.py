"""Models in the Hub's layout, against their own libraries. `make benchmark ONLY=hub_models` has the large ones."""

import json
import shlex
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from airflow_plugin import api
from airflow_plugin.core.backends.hub.export_script import preprocessing_of
from airflow_plugin.core.data.images import recipes
from airflow_plugin.core.documents.dataset import Preprocessing
from airflow_plugin.core.tasks.box_decoders import choose_decoder
from tests.support.documents import ROOT, blocks
from tests.support.images import encoded, tree
from tests.support.running import in_process, refused
from tests.support.texts import TAGS, WORDS, sentences, tagged_sentences, write_conll, write_table

pytestmark = [pytest.mark.slow, pytest.mark.extended]
TIMMS_OWN_ANSWERS = """
import json, sys, timm, torch, PIL.Image
model = timm.create_model("hf-hub:timm/mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
print(model(torch.stack([prepare(PIL.Image.open(path).convert("RGB")) for path in sys.argv[1:]])).tolist())
"""


def check(quantgate, **options):
    with in_process():
        return api.check(store=quantgate.root, **options)


def test_a_timm_model_gives_timms_scores_for_imagenets_folders(quantgate, reference_data, tmp_path):
    photos = sorted((reference_data / "imagenet-500/images").glob("*/*"))[::10]
    tree(tmp_path / "photos", {f"{path.parent.name}/{path.name}": path.read_bytes() for path in photos})
    python = quantgate.store.settings.tools / "timm/bin/python"
    expected = np.array(json.loads(subprocess.check_output([python, "-c", TIMMS_OWN_ANSWERS, *photos])))
    model = "hf://timm/mobilenetv3_small_100.lamb_in1k"
    actual = quantgate.arrays("record", model=model, dataset=tmp_path / "photos")
    np.testing.assert_allclose(actual["logits"], expected, atol=2e-3)

    folders = (reference_data / "imagenet-500/classes.txt").read_text().split()
    is_right = expected.argmax(axis=1) == [folders.index(path.parent.name) for path in photos]
    calibration = reference_data / "imagenet-500/images/n015*/*"
    result = check(quantgate, model=model, dataset=tmp_path / "photos", calibration=calibration)
    assert (result.reference_value, result.summary["provenance"]["settings"]["mode"]) == (is_right.mean(), "int8")
    assert 'The layer "conv_stem" has unequal channels' in result.summary["findings"][0]["title"]
    assert "blocks.0.0.conv_dw" in result.html
    assert "resized to 256 and cropped to 224 × 224 (bicubic)" in result.html
    tree(
        tmp_path / "pets",
        {"my cat/1.png": encoded(np.zeros((8, 8), "u1")), "tench/1.png": encoded(np.ones((8, 8), "u1"))},
    )
    with refused('has the classes "my cat"', '"tench, Tinca tinca"'):
        check(quantgate, model=model, dataset=tmp_path / "pets")


def test_an_embedder_gives_its_librarys_vectors_and_judges_anothers_file(quantgate, tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = [*sentences(40), "Émile's CAFÉ, 東京!", "A very long text. " * 100]
    (tmp_path / "sentences.txt").write_text("\n".join(texts))
    model, files = "sentence-transformers/all-MiniLM-L6-v2", {"dataset": tmp_path / "sentences.txt"}
    expected = SentenceTransformer(model).encode(texts)
    actual = quantgate.arrays("record", model=f"hf://{model}", **files, layer_samples=0)
    np.testing.assert_allclose(actual["sentence_embedding"], expected, atol=1e-5)

    candidate = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    result = check(quantgate, model=f"hf://{model}", candidate=candidate, **files, batch_size=1, min_cosine=0.95)
    assert {found["name"]: found["status"] for found in result.summary["checks"]}["min_cosine"] == "pass"
    assert (result.metric, result.summary["setup"]["pooling"]) == ("neighbour_recall", "mean, at unit length")


def test_a_text_classifier_in_a_folder_answers_as_its_pipeline_and_follows_the_manual(quantgate, tmp_path, monkeypatch):
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate([*WORDS, "[CLS]", "[SEP]", "[MASK]"])}
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), **sizes, initializer_range=0.2, id2label={0: "GOOD", 1: "BAD"}
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "model")
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "model")
    texts = sentences(200)
    answers = transformers.pipeline("text-classification", str(tmp_path / "model"))(texts)
    write_table(tmp_path / "dev.tsv", texts, [answer["label"].lower() for answer in answers])
    result = check(quantgate, model=tmp_path / "model", dataset=tmp_path / "dev.tsv")
    assert len({answer["label"] for answer in answers}) == 2
    assert (result.reference_value, result.summary["figures"]["samples"]) == (1, 200)
    assert result.summary["provenance"]["settings"]["mode"] == "dynamic"
    assert "1/assets.extra/tokenizer.json" in quantgate.store.open(result.model).manifest.files

    monkeypatch.chdir(tmp_path)
    shutil.copy("dev.tsv", "reviews.tsv")
    (tmp_path / "sentences.txt").write_text("\n".join(texts))
    pages = [ROOT / "README.md", ROOT / "docs/how-to/check-a-hub-model.md"]
    name = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    scripts = [code.replace("\\\n", "") for page in pages for code in blocks(page, "sh")]
    lines = [
        line.replace(name, "model").replace("~/.quantgate/data/", "")
        for script in scripts
        for line in script.splitlines()
        if name in line
    ]
    assert len(lines) > 1
    for line in lines:
        assert "\nreason " in quantgate.main(*shlex.split(line)[1:])[1]


def test_a_model_for_images_is_checked_as_a_tflite_with_its_own_preprocessing(quantgate, tmp_path):
    torch.manual_seed(0)
    sizes = {"embedding_size": 16, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=3)).eval()
    network.save_pretrained(tmp_path / "model")
    (processor := transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})).save_pretrained(
        tmp_path / "model"
    )
    images = np.random.default_rng(0).integers(0, 256, (40, 20, 24, 3), np.uint8)
    tree(tmp_path / "photos", {f"{number:02}.png": encoded(image) for number, image in enumerate(images)})
    result = check(quantgate, model=tmp_path / "model", dataset=tmp_path / "photos", format="tflite", min_sqnr_db=25)
    pixels = processor(list(map(Image.fromarray, images)), return_tensors="pt")["pixel_values"]
    actual = quantgate.arrays("record", model=result.model, dataset=tmp_path / "photos")["logits"]
    assert "1/model.tflite" in quantgate.store.open(result.model).manifest.files
    np.testing.assert_allclose(actual, network(pixels).logits.detach(), atol=0.1 * np.abs(actual).max())


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "DeiT", "Bit", "CLIP", "MobileNetV2", "Detr"])
def test_images_get_the_very_pixels_of_a_transformers_processor(kind):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")()
    settings = recipes.with_preset_defaults(Preprocessing(**preprocessing_of(processor.to_dict())))
    for size in ((333, 500), (427, 640), (612, 612), (640, 201)):
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        actual = recipes.normalise(recipes.fit_to_frame(pixels, settings)[None], settings, "float32")
        np.testing.assert_allclose(actual, processor(Image.fromarray(pixels))["pixel_values"], atol=1e-5)


@pytest.mark.parametrize(("kind", "bias"), [("Detr", [0, 0, 0, 3]), ("DeformableDetr", [-3] * 4)])
def test_the_decoder_gives_the_boxes_of_transformers_own(kind, bias):
    from types import SimpleNamespace

    random = np.random.default_rng(0)
    outputs = {"logits": (random.normal(size=(50, 4)) + bias).astype("f"), "pred_boxes": random.random((50, 4), "f")}
    setting = SimpleNamespace(spec=SimpleNamespace(decoder=None), card=None)
    tensors = SimpleNamespace(**{name: torch.tensor(values[None]) for name, values in outputs.items()})
    (own,) = getattr(transformers, f"{kind}ImageProcessorPil")().post_process_object_detection(tensors, 0)
    expected = np.column_stack([own["boxes"], own["scores"], own["labels"]])
    np.testing.assert_allclose(choose_decoder(setting, [outputs]).decode(outputs), expected, atol=1e-6)


def test_a_tagger_in_a_folder_has_the_f1_of_its_librarys_first_pieces(quantgate, tmp_path):
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate([*WORDS, "##x", "[CLS]", "[SEP]", "[MASK]"])}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes, id2label=dict(enumerate(TAGS)))
    model, tokenizer = (
        transformers.BertForTokenClassification(config).eval(),
        transformers.BertTokenizer(vocab=vocabulary),
    )
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    words, tags = tagged_sentences(60)[0], []
    for sentence in words:
        pieces = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
        best = model(**pieces).logits[0].argmax(-1)
        tags.append([TAGS[best[pieces.word_ids().index(place)]] for place in range(len(sentence))])
    result = check(quantgate, model=tmp_path / "model", dataset=write_conll(tmp_path / "test.txt", words, tags))
    assert (result.metric, result.reference_value) == ("entity_f1", 1)


def tiny_recogniser(kind, folder):
    """Return a function that transcribes as transformers does."""
    torch.manual_seed(0)
    if kind == "ctc":
        (folder / "vocab.json").write_text(json.dumps({token: place for place, token in enumerate("|abcde_")}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", pad_token="_")
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=7, conv_dim=[8] * 7, **sizes))
        extractor = transformers.Wav2Vec2FeatureExtractor()
    else:
        name, sizes = "openai/whisper-tiny", {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{part}_{size}": number for part in ("encoder", "decoder") for size, number in sizes.items()}
        config = transformers.AutoConfig.from_pretrained(
            name, d_model=16, max_source_positions=100, max_target_positions=12, init_std=0.5, **sizes
        )
        model, tokenizer = (
            transformers.WhisperForConditionalGeneration(config),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, max_length=12)
        extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    for part in (model.eval(), tokenizer, extractor):
        part.save_pretrained(folder)

    def transcribe(sound):
        inputs = extractor(sound, sampling_rate=16000, return_tensors="pt")
        if kind == "ctc":
            return tokenizer.decode(model(**inputs).logits[0].argmax(-1))
        return tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)

    return transcribe


@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_a_recogniser_writes_what_its_library_writes(quantgate, tmp_path, kind):
    (tmp_path / "model").mkdir(), (tmp_path / "sounds").mkdir()
    transcribe, random, rows = tiny_recogniser(kind, tmp_path / "model"), np.random.default_rng(0), []
    for number in range(12):
        sound = random.normal(0, 0.1, 8000 + 900 * number).astype("f")
        soundfile.write(tmp_path / f"sounds/{number}.wav", sound, 16000, "FLOAT")
        rows.append({"file_name": f"{number}.wav", "text": transcribe(sound)})
    (tmp_path / "sounds/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = check(quantgate, model=tmp_path / "model", dataset=tmp_path / "sounds")
    assert len({row["text"] for row in rows}) > 1
    assert (result.metric, result.reference_value, result.summary["metrics"]["cer"]["reference"]) == ("wer", 0, 0)
    if kind == "whisper":
        soundfile.write(tmp_path / "sounds/0.wav", np.zeros(40_000), 16000)
        with refused('"0.wav" lasts 2.5 s, but the model hears at most 2 s'):
            check(quantgate, model=tmp_path / "model", dataset=tmp_path / "sounds")
