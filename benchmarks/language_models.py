"""SmolLM2-135M against llama-perplexity and a bare transformers loop, on the reference manual that Python ships."""

import math
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np

from airflow_plugin.core.base.host import usable_cores
from airflow_plugin.core.base.llama_cpp_build import BUILT
from airflow_plugin.core.base.settings import Settings
from airflow_plugin.core.base.tools import LLAMA_CPP, install_tool
from airflow_plugin.core.language.models import LlamaCppModel
from airflow_plugin.core.language.scoring import score_window
from benchmarks.measuring import in_turn, middle, quantgate, ratio, report, seconds
from tests.support.simulation import passes_at_its_divergence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, FEW_WINDOWS = 512, 2
MANUAL = "\n".join(topics.values())


def scored(reference, candidate, windows):
    """Each window is its tokens, and which of them count."""
    job, cores = SimpleNamespace(tools=Settings.load().tools), usable_cores().number
    with LlamaCppModel(reference, job) as own, LlamaCppModel(candidate, job) as other:
        own.prepare(WINDOW), other.prepare(WINDOW)
        with ThreadPoolExecutor(cores) as threads:
            return [score_window(own, other, *window, threads) for window in windows]


def by_the_rival(folder, model, text, *options):
    program = install_tool(Settings.load().tools, LLAMA_CPP) / BUILT / "llama-perplexity"
    words = ["-m", model, "-f", text, "-c", WINDOW, "-t", usable_cores().number, "--no-escape", *options]
    command = [program, *map(str, words), "--kl-divergence-base", folder / "logits"]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def figure(printed, name):
    return float(re.search(rf"{name}\s*[:=]\s*([\d.]+)", printed)[1])


def by_us(reference, candidate, text, **options):
    models = ["--reference", reference, "--candidate", candidate]
    return quantgate("evaluate", *models, "--dataset", text, "--max-tokens", WINDOW, **options)


def text_of(folder, tokenizer, windows):
    """The rival drops a last line break, and a last window that is not full."""
    tokens = tokenizer.encode(MANUAL[: 20 * WINDOW * windows]).ids[: WINDOW * windows + 1]
    (path := folder / f"{windows}.txt").write_text(tokenizer.decode(tokens).rstrip("\n") + ".")
    return path, np.reshape(tokens[:-1], (windows, WINDOW))


def agreement(folder, files, text, windows):
    import torch
    import transformers

    later_half = [place > WINDOW // 2 for place in range(WINDOW)]
    theirs = figure(by_the_rival(folder, files["F16"], text), "Final estimate: PPL")
    for mode in ("Q8_0", "Q4_K_M", "Q2_K"):
        printed = by_the_rival(folder, files[mode], text, "--kl-divergence")
        divergence, *surprises, _ = np.hstack(
            scored(files["F16"], files[mode], [(row.tolist(), later_half) for row in windows])
        ).mean(1)
        report(
            f"{mode}: KL {divergence:.5f} against {figure(printed, 'Mean +KLD'):.5f}; "
            f"perplexity {math.exp(surprises[1]):.4f} against {figure(printed, r'Mean PPL.Q.'):.4f}"
        )
    report(f"F16: perplexity {math.exp(surprises[0]):.4f} against {theirs:.4f}")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        loss = np.mean([model(row[None], labels=row[None]).loss.item() for row in torch.tensor(windows)])
    ours = by_us(files["F16"], files["F16"], text).summary["metrics"]
    perplexity = ours["perplexity"]["reference"]
    report(f"the whole command: perplexity {perplexity:.4f} against {math.exp(loss):.4f} by transformers")
    report(f"against itself: KL {ours['kl_divergence']['candidate']}")


def cost(folder, files, short, long):
    def both_runs():
        by_the_rival(folder, files["F16"], long)
        by_the_rival(folder, files["Q4_K_M"], long, "--kl-divergence")

    times = in_turn(rival=lambda: seconds(both_runs), ours=lambda: by_us(files["F16"], files["Q4_K_M"], long).seconds)
    report(f"{middle(times['ours']):.0f} s, which is {ratio(times['ours'], times['rival'])} the rival's two runs")
    last = by_us(files["F16"], files["Q4_K_M"], long, memory=True, keep=True)
    disk = sum(path.stat().st_size for path in Path(last.uri).iterdir())
    report(f"disk: {disk:,} bytes, against {(folder / 'logits').stat().st_size:,}")
    little = by_us(files["F16"], files["Q4_K_M"], short, memory=True)
    report(f"memory: {little.megabytes:,.0f} MB, and {last.megabytes:,.0f} MB at ten times the text")


def figures_by_document(files, tokenizer):
    """Paragraphs of prose, code and tables, from a few tokens to some hundred."""
    paragraphs = random.Random(0).sample(sorted({text for text in MANUAL.split("\n\n") if len(text) > 20}), 200)
    windows = [
        (tokens, [False] + [True] * (len(tokens) - 1))
        for text in paragraphs
        for tokens in [tokenizer.encode(text).ids[:WINDOW]]
    ]
    return [(len(each.divergence), each.divergence.sum()) for each in scored(files["F16"], files["Q4_K_M"], windows)]


def run(folder):
    from tokenizers import Tokenizer

    tokenizer, files = Tokenizer.from_pretrained(MODEL), {"F16": folder / "F16.gguf"}
    quantgate("export", "--model", f"hf://{MODEL}", "--format", "gguf", "--output", files["F16"])
    for mode in ("Q8_0", "Q4_K_M", "Q2_K"):
        quantgate(
            "quantize",
            "--model",
            files["F16"],
            "--mode",
            mode,
            "--output",
            files.setdefault(mode, folder / f"{mode}.gguf"),
        )
    short, windows = text_of(folder, tokenizer, FEW_WINDOWS)
    agreement(folder, files, short, windows)
    cost(folder, files, short, text_of(folder, tokenizer, 10 * FEW_WINDOWS)[0])
    figures = figures_by_document(files, tokenizer)
    for documents in (10, 30, 100, 1000):
        share = passes_at_its_divergence(figures, documents, 2000)
        report(f"a model at its budget passes on {share:.1%} of nights with {documents} documents")
