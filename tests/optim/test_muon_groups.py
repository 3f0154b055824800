"""Which of a model's parameters the Muons orthogonalize."""

import copy
from itertools import pairwise

import pytest
import torch
from helpers import assert_same, train
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import headway
from headway.lab.zoo import models


def orthogonalized(model, *args, **keywords):
    groups = headway.muon_groups(model, *args, **keywords)
    listed = [x for g in groups for x in zip(g["param_names"], map(id, g["params"]), strict=True)]
    assert sorted(listed) == sorted((name, id(x)) for name, x in model.named_parameters())
    return {name for group in groups if group["orthogonalize"] for name in group["param_names"]}


def holding(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, nn.Parameter(torch.ones(part)) if type(part) is tuple else part)
    return module


def block():
    """With a fused matrix, narrow keys, and a feed-forward layer that is declared out of order."""
    attention = holding(q=nn.Linear(8, 8), kv=nn.Linear(8, 6), out=nn.Linear(8, 8))
    return holding(
        a=attention, f=holding(w1=nn.Linear(8, 20), w2=nn.Linear(20, 8), w3=nn.Linear(8, 20))
    )


@given(st.lists(st.integers(2, 9), min_size=2, max_size=6), st.booleans())
def test_in_a_chain_of_any_widths_only_the_last_matrix_is_left_out(widths, is_wrapped):
    chain = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))
    model, prefix = (holding(module=chain), "module.") if is_wrapped else (chain, "")
    assert orthogonalized(model) == {f"{prefix}{at}.weight" for at in range(len(chain) - 1)}


@pytest.mark.parametrize(
    ("before", "after", "hidden"),
    [
        ({}, {"xyz": nn.Linear(8, 50)}, set()),
        ({}, {"as_wide_as_the_rest": nn.Linear(8, 8)}, set()),
        ({"declared_first": nn.Linear(8, 50)}, {}, set()),
        ({}, {"policy": nn.Linear(8, 5), "value": nn.Linear(8, 1)}, set()),
        ({}, {"each": nn.ModuleList([nn.Linear(8, 50), nn.Linear(8, 50)])}, set()),
        ({}, {"deep": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))}, {"deep.0.weight"}),
    ],
)
def test_heads_are_found_whatever_their_names_and_places(before, after, hidden):
    layers = nn.ModuleList([block(), block()])
    model = holding(**before, table=nn.Embedding(50, 8), layers=layers, **after)
    inside = {f"layers.{name}" for name, x in layers.named_parameters() if x.ndim == 2}
    assert orthogonalized(model) == inside | hidden


def test_only_what_a_layer_multiplies_by_is_orthogonalized():
    model = holding(
        positions=(1, 12, 8),
        tables=holding(rows=(12, 8), columns=(12, 8)),
        adapters=nn.ParameterDict({"a": torch.ones(8, 8), "b": torch.ones(8, 8)}),
        mixer=holding(a_log=(8, 4), project=nn.Linear(8, 8)),
        depthwise=nn.Conv1d(8, 8, 3, groups=8),
        conv=nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3)),
        norm=nn.LayerNorm((8, 8)),
        own=holding(weight=(8, 8), bias=(8,)),
        experts=holding(up=(4, 32, 8), up_bias=(4, 32), down=(4, 8, 16)),
        attention=nn.MultiheadAttention(8, 2),
        memory=nn.LSTM(8, 5),
        head=nn.Linear(5, 3),
    )
    assert orthogonalized(model) == {
        *("mixer.project.weight", "conv.parametrizations.weight.original1", "own.weight"),
        *("experts.up", "experts.down", "attention.in_proj_weight", "attention.out_proj.weight"),
        *("memory.weight_ih_l0", "memory.weight_hh_l0"),
    }
    (stacks,) = (group for group in headway.muon_groups(model) if group.get("stacked"))
    assert stacks["param_names"] == ["experts.up", "experts.down"]


@pytest.mark.parametrize("build", [models.small_cnn, models.densenet, models.resnet, models.vgg])
def test_a_convolutional_network_loses_only_its_classifier(build):
    with torch.device("meta"):
        model = build()
    *hidden, _ = (name for name, x in model.named_parameters() if x.ndim > 1)
    assert orthogonalized(model) == set(hidden)


def test_a_lazy_model_is_sorted_before_its_first_batch():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(3))
    optimizer = headway.MuonT(model)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    assert ["whitening" in optimizer.state[x] for x in model.parameters()] == [True] + [False] * 3


def test_the_caller_has_the_last_word():
    model = holding(positions=(12, 8), layers=nn.ModuleList([block(), block()]))
    usual = orthogonalized(model)
    excluded = usual - orthogonalized(model, ["a.kv", model.layers[0].f.w1, "layers.1.*.w2.weight"])
    names = "0.a.kv", "1.a.kv", "0.f.w1", "1.f.w2"
    assert excluded == {f"layers.{name}.weight" for name in names}
    assert orthogonalized(model, include=model.positions) == usual | {"positions"}
    for arguments, message in (
        ({"exclude": "haed"}, "cannot exclude 'haed'"),
        ({"include": [nn.Linear(3, 3)]}, "cannot include this Linear"),
        ({"split": {"positions": 2}}, "nothing in it is orthogonalized"),
    ):
        with pytest.raises(ValueError, match=message):
            headway.muon_groups(model, **arguments)


@pytest.mark.parametrize(
    ("layer", "is_transposed"),
    [
        (holding(fused=nn.Linear(8, 4, bias=False), out=nn.Linear(2, 8)), False),
        (holding(fused=holding(weight=(8, 24)), out=nn.Linear(8, 8)), True),
        (holding(fused=(4, 6, 8), down=(4, 8, 3)), False),
        (holding(fused=(4, 8, 6), down=(4, 3, 8)), True),
    ],
)
def test_a_split_goes_across_the_outputs(layer, is_transposed):
    groups = headway.muon_groups(nn.Sequential(layer, nn.Linear(8, 2)), split={"fused": 2})
    (group,) = (x for x in groups if "blocks" in x)
    assert (len(group["params"]), group["blocks"], group["transposed"]) == (1, 2, is_transposed)


def test_a_model_gets_each_optimizer_where_it_belongs_and_no_decay_on_its_vectors():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))
    hidden, *rest = (twin := copy.deepcopy(model)).parameters()
    head = rest.pop(3)
    train(headway.MuonT(model, lr=0.1, adamw_lr=0.01, weight_decay=0.5))
    groups = [{"params": [hidden], "use_muon": True, "lr": 0.1}]
    groups += [
        {"params": [x], "use_muon": False, "weight_decay": 0.5 * (x is head)}
        for x in twin.parameters()
        if x is not hidden
    ]
    train(headway.MuonT(groups, lr=0.01, weight_decay=0.5))
    assert_same(model.state_dict(), twin.state_dict())


def test_explain_covers_frozen_parameters_and_groups_that_come_later():
    model = holding(layers=nn.ModuleList([block(), block()]))
    model.layers[0].a.q.requires_grad_(False)
    optimizer = headway.MuonT(headway.muon_groups(model, split={"kv": 2}))
    optimizer.add_param_group({"params": torch.ones(3, 3, requires_grad=True), "use_muon": False})
    lines = {" ".join(line.split()) for line in optimizer.explain().splitlines()}
    assert lines > {
        "layers.*.a.q.weight 1 8 × 8 none it is frozen",
        "layers.*.a.kv.weight 2 6 × 8 MuonT, in blocks=2 a hidden layer's matrix",
        "group3.0 1 3 × 3 AdamWT its group says so",
    }
