"""Migrates MuonT's checkpoints from format 1, so that they resume with the rule that wrote them.

They name no parameters, and their groups are not the ones that a model is sorted into today.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from headway.optim.muon.keys import FOREIGN
from headway.optim.step.groups import Group, names_in
from headway.rules.matrices.quintic import JORDANS
from headway.rules.muon import MUONT

_RULE = {
    "format_version": 2,
    "whiten": False,
    "ns_steps": 5,
    "ns_coefficients": JORDANS,
    "adjust_lr_fn": "match_rms_adamw",
    "stacked": False,
    "blocks": 1,
    "transposed": False,
    "decay_vectors": True,
}


def places_in(model: nn.Module, excluded: Collection[Tensor]) -> dict[Tensor, int]:
    """Each parameter's place in the model, complemented if format 1 had it in the second group."""
    second: set[Tensor] = {x for x in model.parameters() if not is_lazy(x) and x.ndim == 3}
    parts: list[Any] = []
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            second -= set(module.parameters())
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            parts.append(module)
        elif hasattr(module, "get_output_embeddings"):
            parts += (getattr(module, x, None) for x in ("classifier", "score", "qa_outputs"))
            parts.append(module.get_output_embeddings())  # type: ignore[operator]
    second.update(excluded, *(x.parameters() for x in parts if isinstance(x, nn.Module)))
    return {x: ~at if x in second else at for at, x in enumerate(model.parameters())}


def is_format_1(saved: Sequence[Mapping[str, Any]]) -> bool:
    return all((x.get("algorithm"), x.get("format_version")) == ("MuonT", 1) for x in saved)


def migrated(saved: Sequence[Group], groups: Sequence[Group]) -> list[Group]:
    """The saved groups in format 2, with names if the optimizer's `groups` show what they are."""
    ignored = FOREIGN.keys() - MUONT.settings.keys()
    is_cpu = all(param.is_cpu for group in groups for param in group["params"])
    new = [{key: x for key, x in group.items() if key not in ignored} | _RULE for group in saved]
    for group in new:
        if is_cpu and group.get("precision", "") is None:
            group["precision"] = "float32"
    if any(map(names_in, new)) or not all("format_1_places" in x and names_in(x) for x in groups):
        return new

    pairs = (zip(x["format_1_places"], names_in(x), strict=True) for x in groups)
    named = sorted((max(at, ~at), at < 0, name) for pair in pairs for at, name in pair)
    by_group = [[name for _, is_second, name in named if is_second == x] for x in (False, True)]
    # They are from `muon_groups`, or else from `model.parameters()`.
    options: list[list[list[str]]] = [[x for x in by_group if x], [[x for _, _, x in named]]]
    for names in options:
        if list(map(len, names)) == [len(group["params"]) for group in saved]:
            return [x | {"param_names": own} for x, own in zip(new, names, strict=True)]
    return new
