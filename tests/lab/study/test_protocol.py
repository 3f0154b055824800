import random
from functools import partial

import numpy as np
import pytest
import torch
import toy
from studies import compare
from torch import nn

import headway
from headway import lab
from headway.lab import Contender, LabError, Workload
from headway.lab.train.randomness import seed_everything

pytestmark = pytest.mark.usefixtures("quick_reports")


def sgd(name, lrs, factory=torch.optim.SGD):
    return Contender(name, factory, {"lr": lrs})


def finals(result, name):
    return [run for run in result.runs if (run.spec.phase, run.spec.contender) == ("final", name)]


def test_a_run_equals_a_hand_written_loop(tmp_path):
    batches = list(zip(toy.inputs.split(64), toy.targets.split(64), strict=True))
    changes = {
        "model": partial(nn.Linear, 6, 3),
        "loss": nn.CrossEntropyLoss(),
        "train": batches[:3],
        "validation": batches[2:],
        "schedule": lambda progress: 1 - progress,
    }
    result = compare(tmp_path, [sgd("a", [0.5]), sgd("b", [0.1])], changes, steps=7)

    seed_everything(1)
    model = nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(7):
        optimizer.param_groups[0]["lr"] = 0.5 * (1 - (step + 0.5) / 7)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batches[step % 3][0]), batches[step % 3][1]).backward()
        optimizer.step()
    expected = nn.functional.cross_entropy(model(toy.inputs[128:]), toy.targets[128:])
    assert result.standings["a"].scores[0] == pytest.approx(expected.item(), rel=1e-6)


def test_seeds_are_fresh_and_paired(tmp_path):
    def noisy_batches():
        for rows in torch.randperm(150).split(32):
            yield toy.inputs[rows] + random.random() + np.random.rand(), toy.targets[rows]

    result = compare(
        tmp_path, [sgd("a", [0.1]), sgd("b", [0.1])], {"train": noisy_batches}, seeds=3
    )
    assert result.standings["a"].scores == result.standings["b"].scores
    assert len({run.curves["validation/loss"][-1] for run in result.runs}) == 1 + 3
    assert result.standings["b"].outcome == "equivalent"


def test_looking_more_often_does_not_change_training(tmp_path):
    few, many = (compare(tmp_path / str(count), evaluations=count) for count in (1, 6))
    assert few.standings["adam"].scores == many.standings["adam"].scores


def test_settings_are_chosen_on_validation_and_judged_on_test(tmp_path):
    wrong_labels = [(toy.inputs, (toy.targets + 1) % 3)]  # on which not learning is best
    contenders = [sgd("a", [0.0, 0.5]), sgd("b", [0.0])]
    result = compare(tmp_path, contenders, {"test": wrong_labels}, seeds=5, steps=40)
    assert result.standings["a"].settings == {"lr": 0.5}
    assert result.standings["b"].outcome == "better"
    assert not any("test/loss" in run.curves for run in result.runs if run.spec.phase == "tuning")


@pytest.mark.parametrize("search", ["adaptive", "grid"])
def test_the_training_loss_can_be_the_objective(tmp_path, search):
    wrong_labels = [(toy.inputs, (toy.targets + 1) % 3)]  # on which not learning is best
    changes = {"validation": wrong_labels, "objective": "train/loss"}
    contenders = [sgd("a", lab.Range(1e-4, 0.5)), sgd("b", [1e-4])]
    result = compare(
        tmp_path, contenders, changes, steps=40, trials=6, search=search, evaluations=5
    )
    assert result.standings["a"].settings["lr"] > 0.1
    assert result.standings["a"].scores == [x.curves["train/loss"][-1] for x in finals(result, "a")]
    assert {tuple(run.steps) for run in result.runs} == {(0, 8, 16, 24, 32, 40)}
    assert "train loss is" in repr(lab.load(tmp_path))


@pytest.mark.parametrize("is_backwards", [False, True])
def test_a_metric_can_be_the_objective(tmp_path, is_backwards):
    metric = partial(lab.accuracy) if is_backwards else lab.error_rate
    changes = {"metrics": {"mine": metric}, "objective": "mine"}
    result = compare(tmp_path, [sgd("a", [0.5]), sgd("b", [1.0])], changes, steps=40)
    assert result.standings["a"].scores == [
        run.curves["validation/mine"][-1] for run in finals(result, "a")
    ]
    assert ("Training mostly raised mine" in repr(result)) == is_backwards


def test_accuracy_leaves_padding_out():
    scores = torch.eye(3)[[0, 1, 2, 2, 0]]
    assert lab.accuracy(nn.Identity(), (scores, torch.tensor([0, 1, 2, 0, -100]))) == 0.75


@pytest.mark.parametrize(
    ("scores", "targets"),
    [
        ((4,), (4,)),
        ((4, 1), (4,)),
        ((4, 1), (4, 1)),
        ((4, 3), (4, 1)),
        ((4, 4), (4, 4)),
        ((4, 3, 3), (4, 3)),
    ],
    ids=str,
)
def test_accuracy_refuses_what_would_broadcast_to_a_wrong_number(scores, targets):
    with pytest.raises(LabError, match="a score for each class"):
        lab.accuracy(nn.Identity(), (torch.ones(scores), torch.ones(targets)))


def test_the_muons_spare_embeddings_whatever_groups_the_workload_has(tmp_path):
    data = [(toy.targets, toy.targets)]
    changes = {
        "model": lambda: nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 3)),
        **dict.fromkeys(["train", "validation"], data),
    }
    default, explicit, without = (
        compare(tmp_path / str(i), ["muon", "muont"], changes | {"groups": groups}, steps=2)
        for i, groups in enumerate([None, headway.muon_groups, nn.Module.parameters])
    )
    for name, standing in default.standings.items():
        assert explicit.standings[name].scores == standing.scores == without.standings[name].scores
        assert "(headway.muon_groups(model), " in standing.source


def test_an_edit_to_an_optimizer_starts_a_new_study(tmp_path):
    def run(out, **edits):
        mine = Contender(
            "mine", lambda *args, lr: torch.optim.SGD(*args, lr, **edits), {"lr": [0.1]}
        )
        return compare(out, ["adam", mine])

    studies = [run(None), run(None, maximize=True), run(None, momentum=0.1), run(None)]
    assert [studies[0].folder == study.folder for study in studies] == [True, False, False, True]
    assert len({study.standings["mine"].mean for study in studies}) == 3
    assert studies[0].standings["mine"].source == "mine.factory(model.parameters(), lr=0.1)"
    with pytest.raises(LabError, match=r"another study: .*mine's first movement was"):
        run(studies[0].folder, momentum=0.1)


def test_a_diverged_run_stops_early_and_loses(tmp_path):
    result = compare(tmp_path, [sgd("calm", [0.3]), sgd("wild", [1e12])], steps=200, seeds=6)
    assert [run.diverged_at for run in finals(result, "wild")] == [25] * 5
    assert result.standings["wild"].outcome == "worse"


def test_a_hopeless_trial_is_stopped_unless_that_is_turned_off(tmp_path):
    pair = [sgd("a", lab.Range(1e-5, 0.1, default=0.1)), sgd("b", [0.1])]
    early, whole = (
        compare(tmp_path / str(x), pair, trials=4, steps=40, stop_early=x) for x in (True, False)
    )
    stopped = [run for run in early.runs if run.was_stopped]
    assert stopped
    assert not any(run.was_stopped for run in whole.runs)
    assert early.standings["a"].settings == whole.standings["a"].settings


def test_shorter_reruns_each_have_the_whole_schedule(tmp_path):
    contenders, changes = [sgd("a", [0.3]), sgd("b", [0.1])], {"schedule": "linear"}
    long = compare(tmp_path / "long", contenders, changes, steps=20, budgets=[0.5])
    short = compare(tmp_path / "short", contenders, changes, steps=10)
    assert [run.curves for run in finals(long, "a")[2:]] == [
        run.curves for run in finals(short, "a")
    ]


def test_bfloat16_autocast(tmp_path):
    dtypes = set()

    def loss(model, batch):
        dtypes.add((logits := model(batch[0])).dtype)
        return nn.functional.cross_entropy(logits, batch[1])

    compare(tmp_path, workload={"loss": loss}, bfloat16=True)
    assert torch.bfloat16 in dtypes


def test_the_callers_generators_and_threads_are_left_alone(tmp_path):
    def state():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_num_threads(),
        )

    before = state()
    compare(tmp_path)
    assert state() == before


SHARED_MODEL, OWN_GENERATOR = nn.Linear(6, 3), np.random.default_rng(0)
SPENT = iter([(toy.inputs, toy.targets)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": ["adam", "adamwtt"]}, "unknown optimizer 'adamwtt'; did you mean 'adamwt'"),
        ({"optimizers": ["adam", "adam"]}, "each named once"),
        ({"seeds": 1}, "seeds must be a whole number from 2"),
        ({"trials": 10**6}, "trials must be"),
        ({"margin": -1}, "margin must be"),
        ({"search": "random"}, "did you mean 'quasi-random'"),
        ({"budgets": [2]}, "fractions between 0 and 1"),
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"workload": {"train": iter([])}}, "training data is an iterator"),
        ({"workload": {"train": lambda: SPENT}}, "training data is empty or exhausted"),
        ({"workload": {"validation": []}}, "validation data is empty"),
        ({"workload": {"model": SHARED_MODEL}}, "a function that builds a new model"),
        ({"workload": {"model": lambda: SHARED_MODEL}}, "the same parameters each time"),
        ({"workload": {"model": partial(nn.Linear, 6, 3, device="meta")}}, "'weight' is on meta"),
        (
            {"workload": {"train": lambda: [(toy.inputs + OWN_GENERATOR.random(), toy.targets)]}},
            "batches differ",
        ),
        ({"workload": {"loss": lambda model, batch: model(batch[0])}}, "one number"),
        ({"workload": {"objective": "acuracy"}}, "did you mean 'accuracy'"),
        ({"workload": {"objective": "accuracy"}}, "minimised, so use `error_rate`"),
        ({"budgets": 0.5}, "a list of fractions"),
        ({"workload": {"schedule": lambda progress: 1 - 2 * progress}}, "schedule gives -0.083"),
        ({"workload": {"metrics": [lab.accuracy]}}, "must be a dictionary"),
        ({"workload": {"metrics": {"x": lambda model, batch: batch[1]}}}, "'x' must give one"),
        ({"workload": {"validation": [{0: toy.inputs, 1: toy.targets}]}}, "this dict is not"),
        ({"workload": {"groups": [{"params": []}]}}, "a function of the model"),
        (
            {"workload": {"groups": lambda _: SHARED_MODEL.parameters()}},
            "the model that it is given",
        ),
        ({"workload": {"groups": lambda x: [{"params": x.parameters(), "lr": 0.1}]}}, "its own lr"),
    ],
)
def test_mistakes_get_one_line_before_any_work(tmp_path, options, message):
    with pytest.raises(LabError, match=message) as caught:
        compare(tmp_path / "study", **options)
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "study").exists()


def test_a_broken_contender_fails_at_once_with_its_own_error(tmp_path):
    with pytest.raises(TypeError, match="unexpected keyword argument 'rate'"):
        compare(tmp_path / "study", ["adam", Contender("x", torch.optim.SGD, {"rate": [1]})])
    assert not (tmp_path / "study").exists()


def test_dict_batches_and_parameter_groups(tmp_path):
    data = [{"x": toy.inputs, "y": toy.targets, "note": "text"}]
    workload = Workload(
        model=lambda: nn.Linear(6, 3),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch["x"]), batch["y"]),
        train=data,
        validation=data,
        groups=lambda model: [{"params": model.parameters(), "lr": 0.0}, {"params": []}],
        steps=3,
    )
    result = compare(tmp_path, workload=vars(workload))
    assert all(len(set(run.curves["validation/loss"])) == 1 for run in result.runs)
    assert "(workload.groups(model), " in result.best.source
