"""A study's results are reused only for the workload that gave them."""

import pytest
import torch
import toy
from helpers import run_python
from studies import compare
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import headway
from headway import lab
from headway.lab.train import fingerprint

pytestmark = pytest.mark.usefixtures("quick_reports")

MENDED = torch.cat([toy.targets[:-1], (toy.targets[-1:] + 1) % 3])


class Lazy(Dataset):
    def __init__(self, labels):
        self._labels = labels

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return toy.inputs[index], self._labels[index]


def in_batches(labels):
    return list(zip(toy.inputs.split(50), labels.split(50), strict=True))


def late_penalty(size):
    def loss(model, batch):
        value = toy.workload.loss(model, batch)
        return value + size * (value < 0.01)

    return loss


# For each field: what makes it from a value, two values, and the name of what differs.
EDITS = [
    ("train", in_batches, toy.targets, MENDED, "training data"),
    (
        "train",
        lambda y: DataLoader(Subset(TensorDataset(toy.inputs, y), range(200))),
        toy.targets,
        MENDED,
        "training data",
    ),
    ("train", lambda y: DataLoader(Lazy(y), 50), toy.targets, MENDED, "training data"),
    ("train", lambda y: lambda: iter(in_batches(y)), toy.targets, MENDED, "training data"),
    ("validation", lambda y: DataLoader(Lazy(y), 50), toy.targets, MENDED, "validation data"),
    ("test", in_batches, toy.targets, MENDED, "test data"),
    ("schedule", lambda x: lambda progress: min(1.0, progress / x), 0.01, 0.05, "schedule"),
    (
        "groups",
        lambda x: lambda model: headway.muon_groups(model, [x]),
        "0",
        "3",
        "parameter groups",
    ),
    ("loss", late_penalty, 1.0, 2.0, "code"),
    ("max_grad_norm", float, 100, 200, "max_grad_norm"),
]


@pytest.mark.parametrize(("field", "make", "before", "after", "name"), EDITS)
def test_an_edit_that_the_first_step_does_not_show_is_noticed(
    tmp_path, field, make, before, after, name
):
    first = compare(tmp_path, workload={field: make(before)})
    assert compare(tmp_path, workload={field: make(before)}).standings == first.standings
    with pytest.raises(lab.LabError, match=f"another study: .*{name} was"):
        compare(tmp_path, workload={field: make(after)})


CODE = """
import torch
LIMIT, calls = 5, 0
def helper(x):
    return x if x in {"a", "b", "c"} else x * LIMIT
class Net(torch.nn.Module):
    def forward(self, x):
        global calls
        calls += 1
        return helper(x)
"""


def code_digest(source):
    exec(source, names := {"__name__": "mine"})
    return fingerprint.of_code([names["Net"]])


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [
        ("x * LIMIT", "x + LIMIT", True),
        ("5, 0", "6, 0", True),
        ("5, 0", "5, 7", False),
        ("class Net", "# a comment\n\n\nclass Net", False),
        ("return helper(x)", "return helper(\n    x,\n)", False),
    ],
)
def test_code_counts_through_its_helpers_but_not_its_layout_or_its_counters(old, new, is_noticed):
    assert (code_digest(CODE) != code_digest(CODE.replace(old, new))) == is_noticed


@pytest.mark.slow
def test_code_has_the_same_digest_in_another_process():
    script = "from headway.lab.train.fingerprint import of_code\n" + CODE + "print(of_code([Net]))"
    assert run_python(script).strip() == code_digest(CODE)
