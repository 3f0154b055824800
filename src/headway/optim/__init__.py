"""The `torch.optim` front end: groups, state and checkpoints."""

from headway.optim.acutum import Acutum
from headway.optim.adamt import AdamT, AdamWT
from headway.optim.backward import StepInBackward
from headway.optim.base import RuleOptimizer
from headway.optim.baselines import AdaBound, Padam
from headway.optim.muon.groups import muon_groups
from headway.optim.muon.optimizers import Muon, MuonT
from headway.optim.projection import Ball, Box
from headway.optim.trainer import use_in_trainer
from headway.optim.trend_family import AdadeltaT, AdamaxT, RMSpropT

__all__ = [
    "Acutum",
    "AdaBound",
    "AdadeltaT",
    "AdamT",
    "AdamWT",
    "AdamaxT",
    "Ball",
    "Box",
    "Muon",
    "MuonT",
    "Padam",
    "RMSpropT",
    "RuleOptimizer",
    "StepInBackward",
    "muon_groups",
    "use_in_trainer",
]
