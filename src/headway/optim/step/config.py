"""What a step needs to know of its optimizer, besides the groups and the state."""

from typing import NamedTuple

import torch

from headway.optim.projection import Projection
from headway.rules.trace.rule import Rule


class Config(NamedTuple):
    rule: Rule
    engine: str
    state_dtype: torch.dtype | None
    projection: Projection | None
    is_partitioned: bool  # whether other ranks' optimizers hold the rest of the model
