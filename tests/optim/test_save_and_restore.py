import copy
import pickle

import pytest
import torch
from helpers import assert_same, parameters, params_of, snapshot, through_a_file, train, twins

import headway


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str
)
def test_a_resumed_run_is_bit_identical(make, dtype):
    unbroken = make(parameters([(7, 5), (600_000,), ()], dtype))
    resumed = make(twins(train(unbroken)), lr=123.0)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(unbroken, start=3)
    train(resumed, start=3)
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_continue_identically(make, clone):
    optimizer = make(parameters(), projection=headway.Ball(2))
    train(optimizer)
    copied = clone(optimizer)
    assert (copied.engine, copied.projection) == (optimizer.engine, optimizer.projection)
    assert_same(train(copied, start=3), train(optimizer, start=3))


@pytest.mark.parametrize(
    ("param_dtype", "state_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
)
def test_state_loads_in_its_own_dtype(make, param_dtype, state_dtype):
    source = make(parameters(dtype=param_dtype))
    target = make(twins(train(source)))
    checkpoint = copy.deepcopy(source.state_dict())
    for state in checkpoint["state"].values():
        state.update({name: x.to(state_dtype) for name, x in state.items() if name != "step"})
    target.load_state_dict(through_a_file(checkpoint))
    assert_same(target.state_dict(), checkpoint)
    assert all(p.isfinite().all() for p in train(target))


def test_loading_shares_nothing(make):
    source = make(parameters(), lr=torch.tensor(0.01))
    target = make(twins(train(source)))
    before = snapshot(source)
    target.load_state_dict(source.state_dict())
    train(target)
    target.param_groups[0]["lr"].mul_(2)
    assert_same(snapshot(source), before)


def _first_slot(checkpoint):
    return next(name for name in checkpoint["state"][1] if name != "step")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda c: c["state"][1].update({_first_slot(c): torch.zeros(12)}),
            r"parameter 1 of group 0 has shape \(33,\).*\(12,\)",
        ),
        (lambda c: c["state"][1].pop(_first_slot(c)), "has state with no '"),
        (lambda c: c["state"][1].update(step=-1), "not a count"),
        (lambda c: c["state"].update({7: {"step": 1}}), "state for 7, which is in no group"),
        (lambda c: c["param_groups"][0].update(lr=float("nan")), "lr must be"),
        (lambda c: c["param_groups"][0].update(algorithm="Other"), "is from Other"),
        (lambda c: c["param_groups"][0].update(format_version=99), "format 99.*upgrade"),
        (lambda c: c["param_groups"][0]["params"].pop(), "2 parameters in the checkpoint, but 3"),
        (lambda c: c["param_groups"].append({}), "2 parameter groups"),
        (lambda c: c.pop("state"), "not an optimizer's checkpoint"),
        (
            lambda c: c.update(torch.optim.Adam(parameters()).state_dict()),
            "not from headway.*lacks",
        ),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_changes_nothing(make, spoil, message):
    optimizer = make(parameters())
    train(optimizer)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    train(optimizer)
    spoil(checkpoint)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(snapshot(optimizer), before)
    optimizer.load_state_dict(before[1])  # no hook of the failed load is left behind


def test_adamt_and_adamwt_do_not_take_each_others_weight_decay():
    with pytest.raises(ValueError, match="from AdamT, not AdamWT"):
        headway.AdamWT(parameters()).load_state_dict(headway.AdamT(parameters()).state_dict())


def test_a_checkpoint_leaves_engine_and_projection_to_the_loader(make):
    source = make(parameters(), projection=lambda params: None)
    train(source)
    target = make(parameters(), engine="auto")
    target.load_state_dict(through_a_file(source.state_dict()))
    assert (target.engine, target.projection) == ("auto", None)


def test_load_hooks_adapt_the_checkpoint_and_see_the_result(make):
    source, target, seen = make(parameters()), make(parameters()), []
    train(source)
    target.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    target.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    target.load_state_dict({"inner": source.state_dict()})
    assert seen == [3]


def test_an_empty_round_trip_and_new_parameters_as_in_accelerate(make):
    optimizer = make(parameters())
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = parameters()
    assert_same(train(optimizer), train(make(parameters())))


def test_a_users_own_state_entries_survive(make):
    source, target = make(parameters()), make(parameters())
    source.state[train(source)[0]]["note"] = torch.tensor([1, 2])
    source.state["epoch"] = 3
    target.load_state_dict(source.state_dict())
    assert target.state["epoch"] == 3
    assert_same(target.state[params_of(target)[0]]["note"], torch.tensor([1, 2]))
