"""The `torch.optim` front end: groups, state and checkpoints."""

from headway.optim.acutum import Acutum
from headway.optim.adamt import AdamT, AdamWT
from headway.optim.base import RuleOptimizer
from headway.optim.projection import Ball, Box

__all__ = ["Acutum", "AdamT", "AdamWT", "Ball", "Box", "RuleOptimizer"]
