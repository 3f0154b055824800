"""Obeys or refuses the keys that other Muons read from a group, which torch would let pass."""

from collections.abc import Collection

from headway.optim.step.groups import Group

# Each with our settings for the same thing. A class refuses those that are not its own.
FOREIGN = {
    **dict.fromkeys(["use_muon", "is_muon", "muon", "use_adamw", "use_adam"], ("orthogonalize",)),
    **dict.fromkeys(["momentum", "mu", "beta", "beta1"], ("momentum", "betas")),
    **dict.fromkeys(["betas", "adamw_betas", "adam_betas", "beta2"], ("adamw_betas", "betas")),
    **dict.fromkeys(["adamw_eps", "adam_eps", "epsilon"], ("adamw_eps", "eps")),
    **dict.fromkeys(["adamw_lr", "adam_lr", "muon_lr"], ("lr",)),
    **dict.fromkeys(["wd", "adamw_wd", "adamw_weight_decay"], ("weight_decay",)),
    **dict.fromkeys(["ns_coeffs", "backend"], ("ns_coefficients",)),
    **dict.fromkeys(["backend_steps", "num_ns_steps"], ("ns_steps",)),
    **dict.fromkeys(["adjust_lr", "use_adjusted_lr", "rms_scale"], ("adjust_lr_fn",)),
    "nesterov": ("trend",),
    "flatten": ("stacked",),
}


def translate(group: Group, defaults: Group) -> None:
    """Rename the keys whose meaning is certain."""
    said = [group.pop("use_muon")] if "use_muon" in group else []
    # Our own name for the rule is stamped under this key, in groups that were used before.
    if (algorithm := group.get("algorithm", "Muon")) not in ("Muon", "MuonT"):
        if algorithm not in ("muon", "adamw"):
            raise ValueError(f"a group's algorithm can be 'muon' or 'adamw', got {algorithm!r}")
        said.append(group.pop("algorithm") == "muon")
    for word in said:
        if group.get("orthogonalize") not in (None, word):
            raise ValueError("a group says both to orthogonalize and not to; keep only one key")
        group["orthogonalize"] = word

    is_adamw = group.get("orthogonalize", defaults["orthogonalize"]) is False
    if is_adamw and "adamw_betas" in defaults:
        for key in "betas", "eps":
            if key in group and f"adamw_{key}" not in group:
                group[f"adamw_{key}"] = group.pop(key)


def check(group: Group, settings: Collection[str], name: str) -> None:
    for key in FOREIGN.keys() & group.keys():
        if key not in settings:
            ours = next(x for x in FOREIGN[key] if x in settings)
            raise ValueError(f"{name} would ignore {key!r} in a group; its setting is {ours!r}")
