"""Compares optimizers on a LightningModule, through its own `training_step`.

python examples/compare_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from headway import lab


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, inputs, batch_idx):
        loss = nn.functional.mse_loss(self.layers(inputs), inputs[:, :2].prod(1, keepdim=True))
        self.log("loss", loss)
        return loss


def build():
    module = Regression()
    module.log = lambda *args, **options: None  # there is no Trainer to log to
    return module


inputs = torch.randn(2560, 8, generator=torch.Generator().manual_seed(0))
workload = lab.Workload(
    model=build,
    loss=lambda module, batch: module.training_step(batch, 0),
    train=DataLoader(inputs[512:], batch_size=32, shuffle=True),
    validation=[inputs[:512]],
    steps=40,
    schedule="cosine",
    max_grad_norm=1.0,  # the Trainer's gradient_clip_val
    accumulate=2,  # and its accumulate_grad_batches
)
mine = lab.Contender("mine", torch.optim.AdamW, {"lr": 1e-3})
print(lab.compare(workload, [mine, "adamwt"], trials=24))
