"""Orthogonalised steps for a model's matrices, and AdamWT for the rest of it."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Unpack

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from headway.optim.base import Options, RuleOptimizer
from headway.optim.step.groups import Group
from headway.rules.muont import MUONT

_HEADS = "classifier", "score", "qa_outputs"  # in Transformers, besides a language model's


class MuonT(RuleOptimizer):
    """Muon with Holt's trend, as one optimizer for a whole model. AdamW's `lr` carries over.

    For a matrix or a convolution kernel, with m̂ as in `AdamT`:

        p′ = p − lr · (0.2 √max(rows, columns) · orthogonalize(m̂) + weight_decay · p)

    `orthogonalize` is five Newton–Schulz steps, which bring the singular values near one. Vectors,
    and all of a group with `orthogonalize=False`, get `AdamWT`. Embeddings and output heads belong
    in such a group: see `muon_groups`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> optimizer = headway.MuonT(headway.muon_groups(model, exclude=[model[-1]]))
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()

    Muon is by Keller Jordan, Yuchen Jin, Vlado Boza, Jiacheng You, Franz Cesista, Laker Newhouse
    and Jeremy Bernstein. The scaling is from "Muon is Scalable for LLM Training" (Liu and others).

    Args:
        precision: Of the Newton–Schulz steps. By default, "float32" on the CPU and "bfloat16"
            elsewhere. Float64 parameters always get float64.
        params, lr, betas, eps, weight_decay, gammas, phis, trend, trend_floor, **options: As for
            `AdamWT`. A matrix uses only the first of each pair.
    """

    rule = MUONT
    for_vectors: ClassVar[Group] = {"orthogonalize": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        gammas: tuple[float, float] = (0.9, 0.999),
        phis: tuple[float, float] = (0.5, 0.5),
        trend: bool = True,
        trend_floor: bool = True,
        orthogonalize: bool = True,
        precision: Literal["float32", "bfloat16"] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, self.settings_among(locals()), **options)


def muon_groups(model: nn.Module, exclude: Iterable[nn.Module | Tensor | str] = ()) -> list[Group]:
    """The model's parameters in two groups, of which `MuonT` does not orthogonalize the second.

    That one holds every `nn.Embedding`, the output heads of Transformers models, stacks of matrices
    such as experts, and whatever is in `exclude`: modules, parameters, or the names of either.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    modules: dict[str, Any] = dict(model.named_modules())
    named = dict(model.named_parameters())
    known = modules | dict(model.named_parameters(remove_duplicate=False))
    parts: list[Any] = [exclude] if isinstance(exclude, nn.Module | Tensor | str) else [*exclude]
    left_out = {param for param in named.values() if not is_lazy(param) and param.ndim == 3}
    for module in modules.values():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):  # whose kernels are no stacks
            left_out -= set(module.parameters())
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            parts.append(module)
        elif hasattr(module, "get_output_embeddings"):
            heads = [module.get_output_embeddings(), *(getattr(module, x, None) for x in _HEADS)]
            parts += (head for head in heads if isinstance(head, nn.Module))

    for part in parts:
        found: Any = known.get(part) if isinstance(part, str) else part
        if not any(found is x for x in known.values()):
            label = repr(part) if isinstance(part, str) else f"this {type(part).__name__}"
            raise ValueError(f"cannot exclude {label}: it is no module or parameter of the model")
        left_out.update(found.parameters() if isinstance(found, nn.Module) else [found])
    groups: list[Group] = [
        {"params": [param for param in named.values() if param not in left_out]},
        {
            "params": [param for param in named.values() if param in left_out],
            "orthogonalize": False,
        },
    ]
    return [group for group in groups if group["params"]]
