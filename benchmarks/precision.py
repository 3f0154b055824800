"""Whether each narrow form ends where float32 does: `python benchmarks/precision.py DATA_DIR`."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import headway
from headway import lab
from headway.lab.zoo.datasets import FASHION_MNIST, Source
from headway.lab.zoo.generative import text
from headway.lab.zoo.images import image_workload


def pure_bfloat16(params, **settings):
    params = list(params)
    for param in params:
        param.data = param.data.bfloat16()
    return headway.AdamWT(params, **settings)


def cnn():
    stages = [[nn.Conv2d(*widths, 3), nn.MaxPool2d(2), nn.ReLU()] for widths in [(1, 16), (16, 32)]]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 5 * 5, 10))


def image_loss(model, batch):
    return cross_entropy(model(batch[0].to(model[0].weight.dtype)).float(), batch[1])


FORMS = {
    "float32": headway.AdamWT,
    "bfloat16-state": partial(headway.AdamWT, state_dtype=torch.bfloat16),
    "int8-state": partial(headway.AdamWT, state_dtype=torch.int8),
    "pure-bfloat16": pure_bfloat16,
}

if __name__ == "__main__":
    source = Source(Path(sys.argv[1]))
    images = image_workload(source, FASHION_MNIST, cnn, epochs=2)
    workloads = [
        replace(text(source, 1000, is_small=True), name="transformer"),
        replace(images, name="cnn", loss=image_loss, metrics={}, schedule="linear"),
    ]
    contenders = [lab.Contender(name, factory, {"lr": 0.01}) for name, factory in FORMS.items()]
    for workload in workloads:
        result = lab.compare(workload, contenders, seeds=5, evaluations=1, workers=2)
        spread = torch.tensor(result.standings["float32"].scores).std()
        print(result, f"\nStandard deviation of float32 over seeds: {spread:.4f}\n")
