"""A tiny MobileNet, a tiny SegFormer, and the loop that trains them."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from scripts.sample_models.drawing import CLASSIFIER_CLASSES, SEGMENTER_CLASSES, SIZE, normalise

BATCH = 32


def named(**layers: nn.Module) -> nn.Sequential:
    """A Sequential whose layers' names, not their numbers, end up in the ONNX graph."""
    return nn.Sequential(OrderedDict(layers))


def conv_bn(
    inputs: int, outputs: int, act: type[nn.Module], kernel: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return named(conv=conv, bn=nn.BatchNorm2d(outputs), act=act())


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(channels, channels // 4, 1)
        self.restore = nn.Conv2d(channels // 4, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.restore(self.reduce(functional.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, act: type[nn.Module], excite: bool = False
    ) -> None:
        super().__init__()
        hidden = 3 * inputs
        self.expand = conv_bn(inputs, hidden, act)
        self.depthwise = conv_bn(hidden, hidden, act, kernel=3, stride=stride, groups=hidden)
        self.se = SqueezeExcite(hidden) if excite else nn.Identity()
        self.project = conv_bn(hidden, outputs, nn.Identity)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.se(self.depthwise(self.expand(x))))
        return x + y if self.residual else y


def classifier() -> nn.Module:
    return named(
        stem=conv_bn(3, 16, nn.ReLU6, kernel=3, stride=2),
        block1=InvertedResidual(16, 16, 2, nn.ReLU6),
        block2=InvertedResidual(16, 16, 1, nn.ReLU6),
        block3=InvertedResidual(16, 24, 2, nn.ReLU6),
        block4=InvertedResidual(24, 24, 1, nn.ReLU6, excite=True),
        block5=InvertedResidual(24, 40, 2, nn.Hardswish),
        block6=InvertedResidual(40, 40, 1, nn.Hardswish),
        head=conv_bn(40, 96, nn.ReLU6),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(96, CLASSIFIER_CLASSES),
    )


# The modules below reshape to plain integers, never to a tensor's shape, so that the export holds no Shape.


class Attention(nn.Module):
    def __init__(self, tokens: int, width: int, heads: int = 2) -> None:
        super().__init__()
        self.tokens, self.width, self.heads = tokens, width, heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        depth = self.width // self.heads
        split = (-1, self.tokens, self.heads, depth)
        query = self.query(x).reshape(split).permute(0, 2, 1, 3)
        key = self.key(x).reshape(split).permute(0, 2, 3, 1)
        value = self.value(x).reshape(split).permute(0, 2, 1, 3)
        mixed = (query @ key * depth**-0.5).softmax(-1) @ value
        return self.out(mixed.permute(0, 2, 1, 3).reshape(-1, self.tokens, self.width))


class Stage(nn.Module):
    """An overlapping patch embedding and one transformer block, giving a side x side feature map."""

    def __init__(self, inputs: int, width: int, stride: int, side: int) -> None:
        super().__init__()
        self.width, self.side = width, side
        self.embed = nn.Conv2d(inputs, width, 2 * stride - 1, stride, stride - 1)
        self.embed_norm = nn.LayerNorm(width)
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(side * side, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = named(fc1=nn.Linear(width, 2 * width), gelu=nn.GELU(), fc2=nn.Linear(2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed_norm(self.embed(x).reshape(-1, self.width, self.side**2).transpose(1, 2))
        x = x + self.attention(self.attention_norm(x))
        x = x + self.mlp(self.mlp_norm(x))
        return x.transpose(1, 2).reshape(-1, self.width, self.side, self.side)


class DecodeHead(nn.Module):
    def __init__(self, fine: int, coarse: int, width: int) -> None:
        super().__init__()
        self.fine = nn.Conv2d(fine, width, 1)
        self.coarse = nn.Conv2d(coarse, width, 1)
        self.fuse = conv_bn(2 * width, width, nn.ReLU)
        self.classify = nn.Conv2d(width, SEGMENTER_CLASSES, 1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        coarse = functional.interpolate(self.coarse(coarse), scale_factor=2.0, mode="bilinear")
        logits = self.classify(self.fuse(torch.cat([self.fine(fine), coarse], dim=1)))
        return functional.interpolate(logits, scale_factor=4.0, mode="bilinear")


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stage1 = Stage(3, 24, stride=4, side=SIZE // 4)
        self.stage2 = Stage(24, 48, stride=2, side=SIZE // 8)
        self.decode = DecodeHead(24, 48, width=24)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.stage1(image)
        return self.decode(fine, self.stage2(fine))


def train(network: nn.Module, pictures: np.ndarray, labels: np.ndarray, steps: int) -> None:
    """Train in place on random batches, and leave the network in eval mode."""
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=6e-3, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(pictures), (BATCH,)).numpy()
        logits = network(torch.from_numpy(normalise(pictures[batch])))
        loss = functional.cross_entropy(logits, torch.from_numpy(labels[batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    network.eval()
