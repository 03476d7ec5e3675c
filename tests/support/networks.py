"""PyTorch architectures, written out because torchvision does not import beside the CPU build of torch."""

import torch
from torch import nn


def convolution(inputs, outputs, size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shortcut = [convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def residual():
    return Residual(4, 8)


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.fc = convolution(3, 64, 7, 2), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        for number, width in enumerate((64, 128, 256, 512), 1):
            self.add_module(
                f"layer{number}", nn.Sequential(Residual(max(64, width // 2), width), Residual(width, width))
            )

    def forward(self, image):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = convolution(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        shortcut = [convolution(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)] if inputs != 4 * width else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        narrow = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(narrow)) + self.downsample(x)).relu()


class ResNet50(ResNet18):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2048, 1000)
        for number, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
            first = Bottleneck(2 * width, width, 2) if number > 1 else Bottleneck(width, width, 1)
            others = [Bottleneck(4 * width, width, 1) for _ in range(blocks - 1)]
            self.add_module(f"layer{number}", nn.Sequential(first, *others))


def unit(*arguments, **options):
    layer = convolution(*arguments, **options)
    return [layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU6()]


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        wide, self.skip = inputs * expansion, stride == 1 and inputs == outputs
        expand = unit(inputs, wide, 1) if expansion > 1 else []
        self.body = nn.Sequential(*expand, *unit(wide, wide, 3, stride, groups=wide), *unit(wide, outputs, 1)[:2])

    def forward(self, x):
        return x + self.body(x) if self.skip else self.body(x)


def mobilenet_v2():
    """Sandler et al.'s table 2. The weights are random, with batch statistics from noise."""
    layers, width = unit(3, 32, 3, 2), 32
    for expansion, outputs, repeats, stride in [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]:
        for repeat in range(repeats):
            layers.append(Inverted(width, outputs, 1 if repeat else stride, expansion))
            width = outputs
    model = nn.Sequential(
        *layers, *unit(width, 1280, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 1000)
    )
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 96, 96)], model)
    return model


class TwoWay(nn.Module):
    """Two inputs, nested outputs, and layers that differ between training and evaluation."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3))

    def forward(self, b, a):
        return {"logits": self.head(b), "more": (a - b, {"doubled": a * 2})}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)


class Recurrent(torch.nn.Module):
    def __init__(self, with_head=True):
        super().__init__()
        self.gru = torch.nn.GRU(12, 64, batch_first=True)
        self.head = torch.nn.Linear(64, 4) if with_head else torch.nn.Identity()

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


def only_recurrent():
    return Recurrent(with_head=False)


class OtherWhenExported(torch.nn.Module):
    def forward(self, x):
        return 2 * x if torch.compiler.is_exporting() else x + 0


def with_a_hard_layer():
    """One channel of layer 3 is a thousand times as large as the others, so its reader, layer 5, loses those."""
    first, hard, reader = convolution(3, 8, 3), convolution(8, 8, 3), convolution(8, 8, 1)
    with torch.no_grad():
        hard.weight[0] *= 1000
        reader.weight[:, 0] /= 1000
    return nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), hard, nn.ReLU(), reader, nn.Flatten(), nn.Linear(128, 8))


class Attending(nn.Module):
    """One block of a transformer, on sequences of any length."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 32), nn.Linear(32, 4)
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, ids, shift):
        vectors = self.embedding(ids + shift)
        scores = self.query(vectors) @ self.key(vectors).transpose(1, 2)
        return self.head((scores.softmax(-1) @ vectors).mean(1))
