"""The whole `quantgate record` command on a .pt2, against a bare loop on the same cores."""

import numpy as np
import torch

from airflow_plugin.core.base.host import usable_cores
from benchmarks.measuring import in_turn, middle, quantgate, ratio, report, seconds
from tests.support.networks import ResNet18


def run(folder):
    torch.set_num_threads(usable_cores().number)
    model, x = ResNet18().eval(), np.random.default_rng(0).normal(size=(2400, 3, 224, 224)).astype("f")

    def bare(rows, batch):
        with torch.inference_mode():
            return seconds(lambda: [model(part).numpy() for part in torch.from_numpy(rows).split(batch)])

    batch = min((1, 4, 8, 32), key=lambda size: bare(x[:96], size))
    np.savez(folder / "x.npz", image=x)
    words = ["--dataset", folder / "x.npz"]
    quantgate(
        "export", "--model", "tests.support.networks:ResNet18", *words, "--format", "pt2", "--output", folder / "m.pt2"
    )
    times = in_turn(
        bare=lambda: bare(x, batch), own=lambda: quantgate("record", "--model", folder / "m.pt2", *words).seconds
    )
    report(
        f"ResNet-18: {ratio(times['bare'], times['own'])} a bare loop's {len(x) / middle(times['bare']):.0f} a second "
        f"over {middle(times['bare']):.0f} s, at its best batch size of {batch}"
    )
