"""Long and disorderly use."""

import gc
import sys

import numpy as np
import pytest
import torch
from helpers import (
    OPTIMIZERS,
    Subject,
    assert_same,
    noise,
    parameters,
    snapshot,
    through_a_file,
    to_numpy,
    train,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import headway

SHAPES = st.sampled_from([(5,), (3, 4), (2, 3, 2, 2), (0,)])
PLACES = st.integers(0, 99)


class Training(RuleBasedStateMachine):
    """An optimizer beside one float64 reference for each of its groups."""

    @initialize(
        label=st.sampled_from([*OPTIMIZERS]), shapes=st.lists(SHAPES, min_size=1, max_size=3)
    )
    def start(self, label, shapes):
        name, own = OPTIMIZERS[label]
        self.make = Subject(name, own | ({"norm": "tensor"} if "norm" in own else {}), "auto")
        self.optimizer = self.make(params := parameters(shapes, torch.float64))
        self.papers, self.seed = [self.make.paper(params)], 0

    def groups(self):
        return zip(self.optimizer.param_groups, self.papers, strict=True)

    def param_at(self, place):
        params = [param for group, _ in self.groups() for param in group["params"]]
        return params[place % len(params)]

    @rule(idle=st.sets(st.integers(0, 2), max_size=2), repeats=st.integers(1, 3))
    def step(self, idle, repeats):
        for _ in range(repeats):
            for group, paper in self.groups():
                for index, param in enumerate(group["params"]):
                    self.seed += 1
                    (grad,) = noise([param.shape], self.seed, torch.float64)
                    param.grad = None if index in idle else grad
                paper.step([to_numpy(param.grad) for param in group["params"]])
            self.optimizer.step()

    @precondition(lambda self: len(self.papers) < 3)
    @rule(shapes=st.lists(SHAPES, max_size=2), maximize=st.booleans())
    def add_group(self, shapes, maximize):
        params = parameters(shapes, torch.float64)
        self.optimizer.add_param_group({"params": params, "maximize": maximize})
        self.papers.append(self.make.paper(params, maximize=maximize))

    @rule(
        place=PLACES,
        lr=st.floats(1e-4, 0.1),
        decay=st.sampled_from([0.0, 0.2]),
        boxed=st.booleans(),
    )
    def reschedule(self, place, lr, decay, boxed):
        group, paper = list(self.groups())[place % len(self.papers)]
        group.update(lr=torch.tensor(lr, dtype=torch.float64) if boxed else lr, weight_decay=decay)
        paper.settings.update(lr=lr, weight_decay=decay)

    @rule(place=PLACES, gap=st.integers(1, 2), is_flipped=st.booleans())
    def move_a_parameter(self, place, gap, is_flipped):
        old = self.param_at(place).data
        order = list(range(old.ndim))[:: -1 if is_flipped else 1]
        home = old.new_zeros(*old.permute(order).shape, gap)[..., 0].permute(order)
        self.param_at(place).data = home.copy_(old)
        old.fill_(float("nan"))

    @rule(place=PLACES)
    def move_its_state(self, place):
        state = self.optimizer.state.get(self.param_at(place), {})
        for name, old in list(state.items()):
            state[name] = old.clone(memory_format=torch.contiguous_format)
            old.fill_(-1)

    @rule(engine=st.sampled_from(["numba", "torch"]))
    def change_engine(self, engine):
        self.optimizer.engine = engine

    @rule()
    def save_and_load(self):
        saved = through_a_file(self.optimizer.state_dict())
        self.optimizer = self.make([{"params": group["params"]} for group, _ in self.groups()])
        self.optimizer.load_state_dict(saved)

    @invariant()
    def follows_the_paper(self):
        for group, paper in self.groups():
            for param, x in zip(group["params"], paper.xs, strict=True):
                np.testing.assert_allclose(to_numpy(param), x, rtol=0, atol=1e-11)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=80, stateful_step_count=25)


@pytest.mark.slow
def test_a_hundred_thousand_steps_keep_nothing():
    optimizer = headway.Acutum(parameters(), max_grad_norm=1.0, lr=1e-6)
    train(optimizer)
    blocks = []
    for step in range(100_001):
        optimizer.param_groups[0]["lr"] = 1e-6 / (1 + step)
        optimizer.step()
        if step in (1000, 100_000):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 1000


def _entries(tree, path=()):
    """The path to everything in a checkpoint."""
    children = (
        tree.items()
        if isinstance(tree, dict)
        else enumerate(tree)
        if isinstance(tree, list)
        else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from _entries(child, (*path, key))


@pytest.mark.parametrize(
    "junk", ["deleted", None, "text", -1, [[]], {"a": 1}, torch.ones(2, 2)], ids=repr
)
def test_damage_anywhere_in_a_checkpoint_is_harmless_or_named(junk):
    def trained():
        train(optimizer := headway.AdamWT(parameters([(3,), (2, 3)])), 2)
        return optimizer

    expected = train(trained(), 1, 2)
    for *parents, last in _entries(trained().state_dict()):
        optimizer = trained()
        before, damaged = snapshot(optimizer), snapshot(optimizer)[1]
        holder = damaged
        for key in parents:
            holder = holder[key]
        if isinstance(junk, str) and junk == "deleted":
            if parents == ["state"]:
                continue  # which is how a parameter that has yet to be stepped is saved
            del holder[last]
        else:
            holder[last] = junk
        try:
            optimizer.load_state_dict(damaged)
        except ValueError:
            assert_same(snapshot(optimizer), before)
        else:
            actual = train(optimizer, 1, 2)
            assert all(map(torch.equal, actual, expected)), (parents, last)
