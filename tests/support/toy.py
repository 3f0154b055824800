"""A workload as a user would write it: dropout, a DataLoader, and lambdas."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from headway import lab

generator = torch.Generator().manual_seed(0)
inputs = torch.randn(200, 6, generator=generator)
targets = (inputs @ torch.randn(6, 3, generator=generator)).argmax(1)

workload = lab.Workload(
    model=lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)),
    loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    train=DataLoader(
        TensorDataset(inputs[:150], targets[:150]), 32, shuffle=True, generator=generator
    ),
    validation=DataLoader(TensorDataset(inputs[150:], targets[150:]), 32),
    metrics={"accuracy": lab.accuracy},
    steps=12,
)
radam = lab.Contender("radam", torch.optim.RAdam, {"lr": lab.Range(1e-3, 1.0)})
