"""Spares a model that is mostly frozen, as in fine-tuning, from being loaded for every run."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from headway.lab.define.batches import digest
from headway.lab.define.workload import Workload
from headway.lab.train.model import build_model
from headway.lab.train.randomness import generator_states, restore_generators


class ModelCache:
    """Keeps an untrained model for each seed, and hands out copies that share its frozen weights.

    Only the model function knows how a seed starts what is trained, so it is still called once for
    each seed. What is kept beside the frozen weights never takes more room than they do.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device, self._is_on = workload, device, True
        self._untrained: dict[int, tuple[nn.Module, dict[str, Any]]] = {}
        self._frozen: dict[str, nn.Parameter] = {}
        self._condition = self._frozen_condition()

    def build(self, seed: int) -> nn.Module:
        if seed not in self._untrained:
            model = build_model(self._workload, seed, self._device)
            if not (self._is_on and self._share_frozen(model)):
                return model
            self._untrained[seed] = model, generator_states(self._device)
        model, generators = self._untrained[seed]
        restore_generators(generators, self._device)
        try:
            return copy.deepcopy(
                model, {id(x): x for x in model.parameters() if not x.requires_grad}
            )
        except Exception:  # it holds something that cannot be copied, such as a lock
            self._turn_off()
            return model

    def gave_a_true_copy(self) -> bool:
        """Ask after each run. A copy's hook or closure may have reached back to its original."""
        originals = (x for model, _ in self._untrained.values() for x in model.parameters())
        is_true = all(param.grad is None or not param.requires_grad for param in originals)
        if not is_true or self._condition != self._frozen_condition():
            self._turn_off()  # frozen weights that a run changes, such as a teacher's, are its own
        return is_true

    def _share_frozen(self, model: nn.Module) -> bool:
        frozen = {name: x for name, x in model.named_parameters() if not x.requires_grad}
        size = sum(x.nbytes for x in frozen.values())
        rest = sum(x.nbytes for x in (*model.parameters(), *model.buffers())) - size
        if not size or rest * (len(self._untrained) + 1) > size:
            return False
        if not self._frozen:
            self._frozen = frozen
            self._condition = self._frozen_condition()
        elif frozen.keys() != self._frozen.keys() or not all(
            map(_are_same, frozen.values(), self._frozen.values())
        ):
            return False
        for name, param in frozen.items():
            param.data = self._frozen[name].data
        return True

    def _frozen_condition(self) -> list[Any]:
        params = [x for model, _ in self._untrained.values() for x in model.parameters()]
        ours = {x.data_ptr() for x in self._frozen.values()}
        is_shared = all(x.requires_grad != (x.data_ptr() in ours) for x in params)
        return [is_shared, *(_checksum(x) for x in self._frozen.values())]

    def _turn_off(self) -> None:
        self._is_on, self._untrained, self._frozen = False, {}, {}
        self._condition = self._frozen_condition()


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _checksum(weight: Tensor) -> tuple[int, torch.dtype, str]:
    """Of its values, since a write through `.data` leaves no other trace."""
    return weight.data_ptr(), weight.dtype, digest([weight.detach().sum(dim=-1).cpu()])
