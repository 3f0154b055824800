"""Workloads as people really write them."""

import copy
import itertools
import math
import subprocess
import sys
import threading
from collections import UserDict, deque
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
import toy
from studies import compare, curves_in
from torch import nn
from torch.nn.functional import cross_entropy

from headway import lab
from headway.lab import Contender, LabError
from headway.lab.train.randomness import seed_everything

pytestmark = pytest.mark.usefixtures("quick_reports")

BATCHES = list(zip(toy.inputs.split(50), toy.targets.split(50), strict=True))
TWINS = [Contender(name, torch.optim.SGD, {"lr": [0.3]}) for name in "ab"]


@pytest.fixture
def study(tmp_path):
    """Runs the toy workload with some changes, in a new folder each time."""
    folders = itertools.count()

    def run(optimizers=TWINS, **changes):
        return compare(tmp_path / str(next(folders)), optimizers, changes, trials=1)

    return run


def scores(result):
    return [score for standing in result.standings.values() for score in standing.scores]


@dataclass(slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


# For each form of batch: how it is made from inputs and targets, and how it is taken apart.
FORMS = {
    "dataclass": (Record, lambda batch: (batch.x, batch.y)),
    "object": (lambda x, y: SimpleNamespace(x=x, y=y), lambda batch: (batch.x, batch.y)),
    "mapping": (lambda x, y: UserDict(x=x, y=y), lambda batch: (batch["x"], batch["y"])),
    "numpy": (lambda x, y: (x.numpy(), y.numpy()), lambda batch: map(torch.from_numpy, batch)),
    "deque": (lambda x, y: deque([x, y]), tuple),
    "read-only": (lambda x, y: MappingProxyType({0: x, 1: y}), lambda batch: batch.values()),
    "with a table": (
        lambda x, y: (SimpleNamespace(table=torch.ones(3), lock=threading.Lock()), x, y),
        lambda batch: batch[1:],
    ),
    "time first": (lambda x, y: (x.T, y), lambda batch: (batch[0].T, batch[1])),
}


def in_form(form, **data):
    pack, unpack = FORMS[form]
    return {
        "loss": lambda model, batch: toy.workload.loss(model, tuple(unpack(batch))),
        "metrics": {},
        **{role: [pack(*batch) for batch in batches] for role, batches in data.items()},
    }


@pytest.mark.parametrize("form", FORMS)
def test_uneven_batches_give_the_mean_over_examples(study, form):
    uneven = [(toy.inputs[:190], toy.targets[:190]), (toy.inputs[190:], toy.targets[190:])]
    whole = study(train=BATCHES, validation=[(toy.inputs, toy.targets)])
    cut = study(**in_form(form, train=BATCHES, validation=uneven))
    assert scores(cut) == pytest.approx(scores(whole), rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_other_data_is_noticed_in_any_form(tmp_path, form):
    compare(tmp_path, workload=in_form(form, train=BATCHES, validation=BATCHES[:1]))
    with pytest.raises(LabError, match="validation data was"):
        compare(tmp_path, workload=in_form(form, train=BATCHES, validation=BATCHES[1:2]))


@pytest.mark.parametrize("form", FORMS)
def test_unpaired_batches_are_refused_in_any_form(study, form):
    changes, own = in_form(form, train=BATCHES, validation=BATCHES), np.random.default_rng(0)
    with pytest.raises(LabError, match="batches differ"):
        study(**changes | {"train": lambda: [changes["train"][i] for i in own.permutation(4)]})


def test_padding_does_not_count_and_a_batch_of_it_is_no_divergence(study):
    labels = toy.targets.clone()
    labels[:50] = labels[55:100] = -100
    batches = [
        {"inputs": x, "labels": y}
        for x, y in zip(toy.inputs.view(4, 5, 10, 6), labels.view(4, 5, 10), strict=True)
    ]
    changes = {
        "loss": lambda model, batch: cross_entropy(model(batch["inputs"]).mT, batch["labels"]),
        "metrics": {"all padding": lambda model, batch: (batch["labels"] < 0).float().mean()},
        "train": batches[::-1],
    }
    joined = {"inputs": toy.inputs[None], "labels": labels[None]}
    cut, whole = (study(**changes, validation=x) for x in (batches, [joined]))
    assert scores(cut) == pytest.approx(scores(whole), rel=1e-6)
    assert cut.best.metrics["all padding"] == pytest.approx(95 / 200)
    assert not any(run.diverged_at for run in cut.runs)


def test_a_workload_can_weigh_its_batches(study):
    first = study(validation=BATCHES[:1])
    assert scores(first) == scores(study(validation=BATCHES, weight=lambda x: x is BATCHES[0]))


def test_a_loss_far_below_zero_is_no_divergence(study):
    def loss(model, batch):
        return toy.workload.loss(model, batch) - 1e5 * model.training

    assert not any(run.diverged_at for run in study(loss=loss).runs)


def test_a_float64_loss_keeps_its_digits(study):
    def shifted(model, batch):
        return 1e9 + toy.workload.loss(model, batch).double()

    assert [x - 1e9 for x in scores(study(loss=shifted))] == pytest.approx(scores(study()), 1e-5)


def test_a_nan_that_reaches_the_weights_is_divergence(study):
    poisoned = [*BATCHES, (math.nan * toy.inputs, toy.targets)]
    assert {run.diverged_at for run in study(train=poisoned).runs} == {6}


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(*toy.workload.model()).eval()


def test_a_pretrained_model_leaves_eval_mode(study):
    assert scores(study(model=Pretrained.from_pretrained)) == scores(study())
    assert scores(study(model=lambda: nn.Sequential(Pretrained.from_pretrained()))) == scores(
        study()
    )


def test_parts_that_were_put_in_eval_mode_stay_in_it(study):
    def model():
        frozen = Pretrained.from_pretrained().requires_grad_(False)
        return nn.Sequential(frozen, nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)).eval())

    def loss(model, batch):
        assert not any(module.training for part in model for module in part.modules())
        return toy.workload.loss(model, batch)

    assert study(model=model, loss=loss).standings["b"].outcome == "equivalent"


def test_lazy_modules_have_their_shapes_when_groups_are_made(study):
    shapes = set()

    def groups(model):
        shapes.add(tuple(param.shape for param in model.parameters()))
        return model.parameters()

    result = study(model=partial(nn.LazyLinear, 3), groups=groups)
    assert shapes == {((3, 6), (3,))}
    first, second, *twin = scores(result)
    assert twin == [first, second]
    assert first != second


def test_a_shared_module_that_training_changes_is_refused_unchanged(study):
    shared = nn.BatchNorm1d(6, affine=False)
    before = copy.deepcopy(shared.state_dict())
    with pytest.raises(LabError, match=r"share '0\.running_mean'"):
        study(model=lambda: nn.Sequential(shared, nn.Linear(6, 3)))
    torch.testing.assert_close(shared.state_dict(), before, rtol=0, atol=0)
    shared.eval()
    assert study(model=lambda: nn.Sequential(shared, nn.Linear(6, 3))).verdict


def test_a_loss_that_remembers_earlier_runs_is_refused(study):
    calls = itertools.count(1)
    with pytest.raises(LabError, match="first loss differs"):
        study(loss=lambda model, batch: next(calls) * toy.workload.loss(model, batch))


def test_a_loss_may_write_to_its_batch(study):
    def masking(model, batch):
        batch["x"][torch.rand(batch["x"].shape) < 0.3] = 0
        return cross_entropy(model(batch["x"]), batch.pop("y"))

    data = [{"x": x.clone(), "y": y} for x, y in BATCHES]
    before = copy.deepcopy(data)
    changes = {"train": data, "validation": data, "metrics": {}}
    result = study(loss=masking, **changes)
    torch.testing.assert_close(data, before, rtol=0, atol=0)
    assert scores(result) == scores(
        study(loss=lambda model, batch: masking(model, copy.deepcopy(batch)), **changes)
    )


def test_a_sparse_tensor_is_never_made_dense(study):
    graph = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)
    data = [(*batch, graph) for batch in BATCHES]
    assert scores(study(train=data)) == scores(study(train=BATCHES))


def test_an_edit_to_a_metric_is_noticed(tmp_path):
    compare(tmp_path, workload={"metrics": {"mine": lab.error_rate}})
    with pytest.raises(LabError, match="first validation mine was"):
        compare(tmp_path, workload={"metrics": {"mine": toy.workload.loss}})


class OwnCriterion(nn.CrossEntropyLoss):
    pass


@pytest.mark.parametrize(
    "criterion",
    [cross_entropy, nn.CrossEntropyLoss(), partial(cross_entropy, ignore_index=9), OwnCriterion()],
    ids=["function", "module", "partial", "subclass"],
)
def test_a_criterion_serves_as_loss_and_as_metric(study, criterion):
    result = study(loss=criterion, metrics={"again": criterion})
    assert scores(result) == scores(study())
    assert result.best.metrics["again"] == result.best.mean


def test_a_loss_that_needs_gradients_is_told_how_to_get_them(study):
    def slope(model, batch):
        points = batch[0]
        return (
            torch.autograd.grad(model(points).sum(), points, create_graph=True)[0].square().mean()
        )

    data = {
        x: [(toy.inputs.clone().requires_grad_(), toy.targets)] for x in ("train", "validation")
    }
    with pytest.raises(RuntimeError, match=r"@torch\.enable_grad"):
        study(loss=slope, **data)
    curve = study(loss=torch.enable_grad()(slope), **data).runs[0].curves["validation/loss"]
    assert curve[-1] < curve[0]


def test_a_schedule_free_optimizer_is_judged_at_its_own_point(study):
    class Away(torch.optim.SGD):
        """Steps only in training mode, and is evaluated with its weights negated."""

        sign = 1

        def train(self):
            self._face(1)

        def eval(self):
            self._face(-1)

        def _face(self, sign):
            for param in self.param_groups[0]["params"]:
                param.data *= sign * self.sign
            self.sign = sign

    away = Contender("away", Away, {"lr": [0.0]})
    result = study([away, TWINS[0]], model=partial(nn.Linear, 6, 3), validation=BATCHES[:1])
    seed_everything(1)
    expected = cross_entropy(-nn.Linear(6, 3)(BATCHES[0][0]), BATCHES[0][1])
    assert result.standings["away"].scores[0] == pytest.approx(expected.item())


class WithoutLr(torch.optim.Optimizer):
    def __init__(self, params, size):
        super().__init__(params, {"lr": None})

    def step(self):
        pass


def test_optimizers_that_a_study_cannot_run_are_named(study):
    with pytest.raises(LabError, match="lbfgs needs a closure"):
        study(["adam", Contender("lbfgs", torch.optim.LBFGS, {"lr": [1.0]})])
    own = Contender("own", WithoutLr, {"size": [1]})
    assert study(["adam", own]).verdict
    with pytest.raises(LabError, match="own has no lr"):
        study(["adam", own], schedule="cosine")
    data = [(toy.targets, toy.targets)]
    with pytest.raises(LabError, match="sgd needs dense gradients"):
        study(
            "sgd,adam", model=partial(nn.Embedding, 3, 3, sparse=True), train=data, validation=data
        )


def test_a_tensor_setting_can_be_pasted():
    lr = torch.tensor(0.0123456)
    line = Contender("a", partial(torch.optim.Adam, lr=lr), {"eps": [1.0]}).source({"eps": 0})
    assert eval(line, {"torch": torch, "model": nn.Linear(1, 1)}).defaults["lr"] == lr


SCRIPT = """
import dataclasses, torch
from headway import lab

@dataclasses.dataclass
class Batch:
    x: torch.Tensor

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        torch.multiprocessing.set_forkserver_preload(["torch"])  # for speed alone
        return 8

    def __getitem__(self, index):
        return torch.full([3], index / 8)

def collate(rows):
    return Batch(torch.stack(rows))

loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=1, timeout=60, {})
loss = lambda model, batch: model(batch.x).square().mean()
workload = lab.Workload(lambda: torch.nn.Linear(3, 1), loss, loader, [collate([torch.ones(3)])])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked DataLoader workers")
@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("my.train.py", "collate_fn=lambda rows: collate(rows)"),
        ("train.py", "collate_fn=collate, multiprocessing_context='forkserver'"),
    ],
)
@pytest.mark.slow
def test_a_files_own_classes_reach_a_loaders_workers_and_come_back(tmp_path, file, arguments):
    (tmp_path / file).write_text(SCRIPT.format(arguments))
    options = "--optimizers=adam,sgd --trials=1 --seeds=2 --steps=2 --evaluations=1 --workers=2"
    command = [sys.executable, "-m", "headway", "compare", file, "--out=out"]
    subprocess.run([*command, *options.split()], cwd=tmp_path, check=True)
    assert len(curves_in(tmp_path / "out")) == 2 * (1 + 2)
