"""The networks that workloads train and benchmarks time."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def mlp(*widths: int, dropout: float = 0.0) -> nn.Module:
    """Linear layers with ReLU between them. With two widths, that is logistic regression."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [
            nn.Linear(inputs, outputs),
            nn.ReLU(),
            *([nn.Dropout(dropout)] if dropout else []),
        ]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def small_cnn() -> nn.Module:
    """The AdamT paper's c64-c64-fc600, for 32 × 32 colour images of ten classes."""
    stages = [[nn.Conv2d(inputs, 64, 5), nn.ReLU(), nn.MaxPool2d(2)] for inputs in (3, 64)]
    head = nn.Flatten(), nn.Linear(64 * 5 * 5, 600), nn.ReLU(), nn.Dropout(0.5), nn.Linear(600, 10)
    return nn.Sequential(*stages[0], *stages[1], *head)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(inputs, outputs, size, stride), nn.BatchNorm2d(outputs))


def _norm_conv(inputs: int, outputs: int, size: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), _conv(inputs, outputs, size))


def classifier(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def vgg(blocks: tuple[int, ...] = (2, 2, 3, 3, 3), width: int = 64, classes: int = 10) -> nn.Module:
    """VGG (Simonyan and Zisserman, 2014) with batch norm; by default, VGG-16's convolutions."""
    layers, inputs = [], 3
    for stage, depth in enumerate(blocks):
        for _ in range(depth):
            layers += [conv_norm(inputs, inputs := width << min(stage, 3), 3), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, *classifier(inputs, classes))


class DenseLayer(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.branch(x)], dim=1)


def densenet(
    blocks: tuple[int, ...] = (16, 16, 16), growth: int = 12, classes: int = 10
) -> nn.Module:
    """DenseNet-BC (Huang and others, 2017) for 32 × 32 images; by default, of depth 100."""
    width = 2 * growth
    layers = [_conv(3, width, 3)]
    for index, depth in enumerate(blocks):
        if index:
            layers += [_norm_conv(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(depth):
            layers.append(
                DenseLayer(_norm_conv(width, 4 * growth, 1), _norm_conv(4 * growth, growth, 3))
            )
            width += growth
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), *classifier(width, classes))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            conv_norm(inputs, width, 1),
            nn.ReLU(),
            conv_norm(width, width, 3, stride),
            nn.ReLU(),
            conv_norm(width, 4 * width, 1),
        )
        keeps_shape = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if keeps_shape else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x))


def resnet(
    blocks: tuple[int, ...] = (3, 4, 6, 3),
    width: int = 64,
    classes: int = 1000,
    small_images: bool = False,
) -> nn.Module:
    """A bottleneck ResNet (He and others, 2016); by default, ResNet-50."""
    layers = [conv_norm(3, width, 3), nn.ReLU()]
    if not small_images:
        layers = [conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, depth in enumerate(blocks):
        for index in range(depth):
            layers.append(_Bottleneck(inputs, width << stage, 2 if stage and not index else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, *classifier(inputs, classes))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool = True) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Flatten(2), nn.Linear(width, width))
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            query, key, value, is_causal=self.is_causal
        )
        x = x + self.merge(attended.transpose(1, 2))
        output: Tensor = x + self.feed(x)
        return output


class Transformer(nn.Module):
    """A causal language model with a tied head; by default, of GPT-2's size."""

    def __init__(
        self,
        vocabulary: int = 50257,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(
            *(_Block(width, heads) for _ in range(depth)), nn.LayerNorm(width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.tokens) + self.positions[: tokens.size(1)]
        return functional.linear(self.blocks(x), self.tokens)


class PatchTransformer(nn.Module):
    """A small vision transformer (Dosovitskiy and others, 2021) for 32 × 32 colour images."""

    def __init__(self, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, stride=8)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(
            *(_Block(width, 2, is_causal=False) for _ in range(depth)), nn.LayerNorm(width)
        )
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT + self.positions
        output: Tensor = self.head(self.blocks(x).mean(dim=1))
        return output


class _Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.adapter = nn.Sequential(
            nn.Linear(frozen.in_features, rank, bias=False),
            nn.Linear(rank, frozen.out_features, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.frozen(x) + self.adapter(x)
        return output


def with_lora(model: nn.Module, rank: int = 8) -> nn.Module:
    """Freeze `model` and give each of its linear layers a low-rank adapter."""
    for parent in list(model.requires_grad_(False).modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Adapted(child, rank))
    return model
