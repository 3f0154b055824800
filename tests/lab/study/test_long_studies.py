import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import toy
from helpers import run_python
from studies import TOY, compare, curves_in

import headway
from headway import lab
from headway.lab.study.store import Store
from headway.lab.train import snapshots

pytestmark = pytest.mark.usefixtures("quick_reports")
OPTIONS = [
    "--optimizers=adam,acutum",
    "--trials=24",
    "--seeds=3",
    "--evaluations=2",
    "--threads=1",
    "--steps=40",
]


@pytest.fixture
def unbroken(tmp_path):
    compare(tmp_path / "unbroken", "adam,acutum", trials=24, seeds=3, steps=40)
    return curves_in(tmp_path / "unbroken")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_group_alive(group):
    listed = subprocess.run(
        ["ps", "-o", "stat=", "-g", str(group)], capture_output=True, text=True, check=False
    )
    return any(not state.startswith("Z") for state in listed.stdout.split())


@pytest.mark.skipif(sys.platform != "linux", reason="signals and process groups")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_losses(tmp_path, unbroken, count):
    out = tmp_path / "study"
    command = [
        sys.executable,
        "-m",
        "headway",
        "compare",
        TOY,
        *OPTIONS,
        f"--workers={count}",
        "--out",
        out,
    ]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(list(out.glob("runs/*.json"))) >= 3 or process.poll() is not None)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_group_alive(process.pid), 20)
    kept = files_in(out / "runs")
    assert 3 <= len(kept) < len(unbroken)
    with pytest.raises(lab.LabError, match="unfinished"):
        lab.load(out)

    subprocess.run(command, check=True, capture_output=True)
    assert curves_in(out) == unbroken
    assert kept.items() <= files_in(out / "runs").items()


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's local clusters")
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")
@pytest.mark.slow
def test_a_ray_cluster_that_loses_a_node(tmp_path, unbroken):
    script = """
        import pathlib, sys, threading, time
        import ray._private.node, ray.cluster_utils
        from headway.lab.cli import parser

        # Ray's dashboard process asks cloud metadata services who it is, even with reporting off.
        ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
        cluster, out = ray.cluster_utils.Cluster(), pathlib.Path(sys.argv[-1])
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
        cluster.add_node(include_dashboard=False, **node)
        doomed = cluster.add_node(**node)

        def kill_midway():
            while len(list(out.glob("runs/*.json"))) < 4:
                time.sleep(0.01)
            print("killed after", len(list(out.glob("runs/*.json"))))
            doomed.kill_raylet()

        threading.Thread(target=kill_midway, daemon=True).start()
        try:
            sys.exit(parser.main(["compare", "--ray", cluster.address, *sys.argv[1:]]))
        finally:
            cluster.shutdown()
    """
    loopback_only = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    out = tmp_path / "study"
    output = run_python(
        script, TOY, *OPTIONS, "--out", out, env=os.environ | loopback_only, timeout=300
    )
    assert 4 <= int(output.split("killed after")[1].split()[0]) < len(unbroken)
    assert curves_in(out) == unbroken


@pytest.mark.slow
def test_a_loader_with_workers_of_its_own_gives_the_same_losses_in_workers(tmp_path):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.randn(6), index % 3

    loader = torch.utils.data.DataLoader(Noisy(), 8, num_workers=1, persistent_workers=True)
    for count in 1, 2:
        compare(
            tmp_path / str(count),
            workload={"train": loader, "loss": torch.nn.CrossEntropyLoss()},
            trials=1,
            workers=count,
        )
    assert curves_in(tmp_path / "1") == curves_in(tmp_path / "2")


def test_a_long_run_resumes_from_its_middle(tmp_path, monkeypatch):
    calls, budget = [], [float("inf")]

    def loss(model, batch):
        calls.append(model.training)
        if sum(calls) > budget[0]:
            raise KeyboardInterrupt
        return toy.workload.loss(model, batch)

    def study(name):
        calls.clear()
        changes = {"loss": loss, "schedule": "linear"}
        compare(tmp_path / name, "adamt,sgd", changes, steps=42, evaluations=1)
        return sum(calls)

    monkeypatch.setattr(snapshots, "INTERVAL", 0)
    whole = study("unbroken")
    budget[0] = 2 + 2 + 30  # the preflight, the warm-up, and into the first run's third quarter
    with pytest.raises(KeyboardInterrupt):
        study("broken")
    budget[0] = float("inf")
    assert study("broken") == whole - 21
    assert curves_in(tmp_path / "broken") == curves_in(tmp_path / "unbroken")
    assert not list(tmp_path.glob("*/in-flight/*"))


def test_a_finished_study_runs_nothing_and_opens_without_its_workload(tmp_path):
    first = compare(tmp_path)
    before = files_in(tmp_path)
    assert compare(tmp_path).standings == lab.load(tmp_path).standings == first.standings
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "more",
    [{"trials": 26}, {"seeds": 7}, {"optimizers": "adam,nadam,sgd"}, {"budgets": [0.5]}],
    ids=lambda more: next(iter(more)),
)
@pytest.mark.slow
def test_a_study_grows_by_its_missing_runs_alone(tmp_path, more):
    sizes = {"trials": 17, "seeds": 3, "steps": 6}
    compare(tmp_path / "grown", **sizes)
    kept = files_in(tmp_path / "grown" / "runs")
    grown, fresh = (compare(tmp_path / name, **sizes | more) for name in ("grown", "fresh"))
    assert kept.items() < files_in(tmp_path / "grown" / "runs").items()
    assert [(x.spec, x.curves) for x in grown.runs] == [(x.spec, x.curves) for x in fresh.runs]
    widths = [
        x.standings["sgd"].interval[1] - x.standings["sgd"].difference for x in (grown, fresh)
    ]
    assert widths[0] > widths[1] if {"trials", "seeds"} & set(more) else widths[0] == widths[1]


def test_numpys_numbers_and_infinity_are_stored_and_can_be_pasted(tmp_path):
    space = {"lr": lab.Range(*np.logspace(-2, 0, 2)), "max_grad_norm": [math.inf]}
    odd = lab.Contender("odd", headway.AdamT, space | {"betas": (list(np.ones(1) / 2), 0.9)})
    first, again = (compare(tmp_path, ["sgd", odd], {"max_grad_norm": math.inf}) for _ in range(2))
    assert first.standings == again.standings
    names = {"headway": headway, "model": torch.nn.Linear(1, 1)}
    pasted = eval(first.standings["odd"].source, names).defaults
    assert (pasted["betas"], pasted["max_grad_norm"]) == ((0.5, 0.9), math.inf)


def test_a_study_that_is_stopped_while_it_grows_keeps_its_verdict(tmp_path, monkeypatch):
    first = compare(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Store, "conclude", Mock(side_effect=KeyboardInterrupt))
        compare(tmp_path, trials=3)
    assert lab.load(tmp_path).standings == compare(tmp_path).standings == first.standings


def test_another_margin_judges_the_same_runs_again(tmp_path):
    pair = [
        lab.Contender(name, torch.optim.SGD, {"lr": lr}) for name, lr in [("a", 0.1), ("b", 0.2)]
    ]
    assert compare(tmp_path, pair).standings["b"].outcome != "equivalent"
    kept = files_in(tmp_path / "runs")
    assert compare(tmp_path, pair, margin=10).standings["b"].outcome == "equivalent"
    assert files_in(tmp_path / "runs") == kept


def test_studies_with_no_folder_named_keep_apart():
    folders = [compare(None, steps=steps).folder for steps in (3, 4, 3)]
    assert folders[0] == folders[2] != folders[1]
    assert compare(None, steps=3, seeds=3).folder == folders[0] != compare(None, steps=3).folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 13}, "steps was 12 and is now 13"),
        ({"threads": 2}, "threads was 1 and is now 2"),
        (
            {"optimizers": ["adam", "nadam"]},
            r'optimizers was \["adam", "sgd"\] and is now \["adam", "nadam"\]',
        ),
        ({"optimizers": ["adam", lab.Contender("sgd", torch.optim.SGD, {"lr": [1.0]})]}, "sgd's"),
        ({"optimizers": ["sgd", "adam"]}, "optimizers was"),
        ({"trials": 1}, "trials was 2 and is now 1"),
        ({"workload": {"schedule": "cosine"}}, "schedule was"),
        ({"workload": {"model": lambda: torch.nn.Linear(6, 3)}}, "the workload's model was"),
        (
            {"workload": {"loss": lambda *args: 2 * toy.workload.loss(*args)}},
            "the workload's first loss was",
        ),
        (
            {"workload": {"validation": [(toy.inputs, toy.targets)]}},
            "the workload's validation data was",
        ),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, options, message):
    compare(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(lab.LabError, match=f"holds another study: {message}"):
        compare(tmp_path, **options)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("study.json", lambda text: text[:50], "study.json is damaged"),
        (
            "study.json",
            lambda text: json.dumps(json.loads(text) | {"format": 99}),
            "study format 99",
        ),
        ("runs/tuning-adam-*-trial1*", lambda text: "", "is damaged.*delete it to redo"),
        (
            "runs/final-adam-*-seed1-*",
            lambda text: re.sub(r'("validation/loss":\[[^]]*,)[^]]*', r"\1null", text),
            "scores are missing.*delete it to redo",
        ),
        (
            "runs/tuning-adam-*-trial1*",
            lambda text: text.replace('"seed":0', '"seed":5'),
            "not the run that belongs",
        ),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, pattern, change, message):
    compare(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_text(change(path.read_text()))
    with pytest.raises(lab.LabError, match=message):
        compare(tmp_path)


def test_somebody_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(lab.LabError, match=r"is no study's, yet has a results\.json"):
        compare(tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


def test_two_studies_cannot_share_a_folder(tmp_path):
    with Store(tmp_path).locked(), pytest.raises(lab.LabError, match="another study is running"):
        compare(tmp_path)
