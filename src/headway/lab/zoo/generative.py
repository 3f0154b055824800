"""The workloads that do not classify images: a VAE, a GAN and a language model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway.lab.define.workload import Workload
from headway.lab.zoo import models
from headway.lab.zoo.datasets import MNIST, Source
from headway.lab.zoo.images import image_workload


class Autoencoder(nn.Module):
    """Kingma and Welling's: by default 500 tanh units each way, and 20 Gaussian latents."""

    def __init__(self, width: int = 500) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(784, width), nn.Tanh(), nn.Linear(width, 2 * 20))
        self.decode = nn.Sequential(nn.Linear(20, width), nn.Tanh(), nn.Linear(width, 784))

    def negative_elbo(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels = batch[0].flatten(1)
        mean, log_variance = self.encode(pixels).chunk(2, dim=1)
        logits = self.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        mismatch = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        divergence: Tensor = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (mismatch + divergence) / len(pixels)


def vae(source: Source, epochs: int, subset: int | None) -> Workload:
    workload = image_workload(source, MNIST, Autoencoder, epochs, subset, batch=150)
    return replace(workload, loss=Autoencoder.negative_elbo, metrics={})


class _Adversaries(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(models.mlp(32, 256, 784), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(784, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))

    def sample(self, like: Tensor) -> Tensor:
        fakes: Tensor = self.generator(torch.randn(len(like), 32, device=like.device))
        return fakes

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Both non-saturating losses, each of which reaches only its own network.

        So one optimizer's step is a simultaneous step of the two.
        """
        real = batch[0].flatten(1)
        fake = self.sample(real)
        frozen = {name: param.detach() for name, param in self.critic.named_parameters()}
        fooled = torch.func.functional_call(self.critic, frozen, fake)
        scores = torch.cat([-self.critic(real), self.critic(fake.detach()), -fooled])
        return functional.softplus(scores).sum() / len(real)

    def distance(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """The sliced 1-Wasserstein distance from real images, over 256 random directions."""
        real = batch[0].flatten(1)
        directions = functional.normalize(torch.randn(784, 256, device=real.device), dim=0)
        ours, theirs = ((x @ directions).sort(dim=0).values for x in (self.sample(real), real))
        return (ours - theirs).abs().mean()


def gan(source: Source, epochs: int, subset: int | None) -> Workload:
    return replace(
        image_workload(source, MNIST, _Adversaries, epochs, subset),
        loss=_Adversaries.loss,
        metrics={"distance": _Adversaries.distance},
        objective="distance",
        schedule="linear",
    )


@dataclass(frozen=True)
class _Windows:
    """Random stretches of a text, without end."""

    windows: Tensor
    batch: int

    def to(self, device: torch.device) -> "_Windows":
        return replace(self, windows=self.windows.to(device))

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            yield self.windows[torch.randint(len(self.windows), (self.batch,))]


def _next_character_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    tokens = tokens.long()
    return functional.cross_entropy(
        model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten()
    )


def text(source: Source, steps: int, is_small: bool) -> Workload:
    width, depth, context = (64, 2, 32) if is_small else (256, 4, 128)
    return characters(source, width, depth, context, batch=32, steps=steps)


def characters(
    source: Source, width: int, depth: int, context: int, batch: int, steps: int
) -> Workload:
    """A character transformer on Tiny Shakespeare, split 90, 5 and 5% in order."""
    letters, note = source.shakespeare()
    codes = torch.tensor(list(map(ord, letters)))
    alphabet, tokens = codes.unique(return_inverse=True)
    train, validation, test = tokens.short().tensor_split(
        [len(tokens) * 90 // 100, len(tokens) * 95 // 100]
    )
    return Workload(
        name=note,
        model=partial(models.Transformer, len(alphabet), context, width, depth, heads=4),
        loss=_next_character_loss,
        train=_Windows(train.unfold(0, context + 1, 1), batch),
        validation=validation.unfold(0, context + 1, context).split(256),
        test=test.unfold(0, context + 1, context).split(256),
        schedule="linear",
        steps=steps,
    )
