"""The command line, the report and results.json."""

import errno
import json
import os
import re
from html.parser import HTMLParser
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import run_python
from studies import TOY, compare

from headway.lab import Contender, load
from headway.lab.bench import steps as bench
from headway.lab.cli import parser
from headway.lab.zoo import workloads


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_main_job(tmp_path, capsys):
    assert (
        parser.main(
            [
                "compare",
                "digits",
                "--trials=18",
                "--seeds=2",
                "--budgets=0.5",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    results = json.loads((tmp_path / "results.json").read_text())
    assert [standing["name"] for standing in results["standings"]] == [
        "adam",
        "sgd",
        "adamt",
        "acutum",
    ]
    assert results["standings"][0]["metrics"]["accuracy"] > 0.9
    assert results["environments"][0]["torch"] == torch.__version__
    assert (results["settings"]["final_seeds"], len(results["runs"])) == ([1, 2], 4 * (18 + 3 * 2))
    assert results["verdict"] in " ".join(printed.out.split())
    assert all(standing["source"] in printed.out for standing in results["standings"])
    assert "left" in printed.err
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    page = Page((tmp_path / "report.html").read_text())
    charts = {attributes["alt"] for tag, attributes in page.tags if tag == "img"}
    assert charts >= {
        "test loss against step",
        "train loss minus adam's against step",
        "validation loss against lr",
        "best validation loss so far against trials",
        "final test loss against steps in the run",
    }
    links = [
        value
        for _, attributes in page.tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)

    (tmp_path / "report.html").unlink()
    assert parser.main(["report", str(tmp_path)]) == 0
    assert Page((tmp_path / "report.html").read_text()).tags == page.tags


def test_names_stay_text_and_divergence_is_drawn(tmp_path):
    name = "<script>x</script> [bold] $\\bad$ ../up"
    wild = Contender(name, torch.optim.SGD, {"lr": [1e12, 1e13], "foreach": [None, True]})
    result = compare(
        tmp_path,
        ["adamt", wild],
        {"name": name, "metrics": {name: lambda *_: float("nan")}},
        steps=60,
    )
    for html in (tmp_path / "report.html").read_text(), result._repr_html_():
        assert name in Page(html).text
        assert "script" not in {tag for tag, _ in Page(html).tags}
    assert name in repr(result)
    json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)


def test_a_study_in_which_everything_diverges_still_reports(tmp_path):
    result = compare(
        tmp_path, [Contender(name, torch.optim.SGD, {"lr": [1e12]}) for name in "ab"], steps=60
    )
    assert result.verdict.startswith("Every optimizer diverged")


@pytest.mark.usefixtures("quick_reports")
def test_a_users_own_workload_and_contender(capsys):
    assert (
        parser.main(
            [
                "compare",
                f"{TOY}:workload",
                f"--optimizers=adam,{TOY}:radam",
                "--trials=1",
                "--seeds=2",
            ]
        )
        == 0
    )
    assert "torch.optim.RAdam(model.parameters(), lr=" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "digit"], "did you mean 'digits'"),
        (["compare", "missing.py:workload"], "there is no file"),
        (["compare", f"{TOY}:worklaod"], "did you mean 'workload'"),
        (["compare", f"{TOY}:inputs"], "gives a Tensor, not a headway.lab.Workload"),
        (["compare", "fashion-logreg", "--data=nowhere"], "Fashion-MNIST is missing"),
        (["compare", str(TOY), "--out", str(TOY)], "as a study folder"),
        (["compare", "digits", "--set=lr"], "takes the form"),
        (["compare", "digits", "--set=adma.lr=1"], "did you mean 'adam'"),
        (["compare", "digits", "--set=lrr=1"], "did you mean 'lr'"),
        (["compare", "digits", "--set=lr=1:a"], "a range is two numbers"),
        (["compare", "digits", "--set=betas=0.9,0.95"], "set beta1 or beta2"),
        (["report", "."], "holds no study"),
        (["bench", "--models=gpt"], "did you mean 'gpt2'"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    assert parser.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.usefixtures("quick_reports")
def test_settings_can_be_fixed_or_given_other_ranges(tmp_path):
    changes = "lr=0.01:0.02", "beta2=0.95", "sgd.nesterov=true", "adam.weight_decay=0,0.1"
    options = "--optimizers=adam,sgd", "--trials=1", "--seeds=2", f"--out={tmp_path}"
    assert parser.main(["compare", str(TOY), *options, *(f"--set={x}" for x in changes)]) == 0
    adam, sgd = (result := load(tmp_path)).standings.values()
    assert all(0.01 <= standing.settings["lr"] <= 0.02 for standing in (adam, sgd))
    assert ", 0.95)" in adam.source
    assert "nesterov=True" in sgd.source
    assert result.plan.knobs_of("adam")["weight_decay"] == [0, 0.1]


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_cannot_be_written_gets_one_line(tmp_path, monkeypatch, capsys, code):
    result = compare(tmp_path / "done")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(code, os.strerror(code))))
    assert parser.main(["compare", str(TOY), f"--out={tmp_path / 'new'}"]) == 2
    assert parser.main(["report", str(tmp_path / "done")]) == 0
    printed = capsys.readouterr()
    assert [os.strerror(code) in line for line in printed.err.splitlines()] == [True, True]
    assert result.verdict in printed.out
    assert load(tmp_path / "done").standings == result.standings


def test_an_error_in_the_users_code_keeps_its_traceback(tmp_path):
    (tmp_path / "train.py").write_text("def workload():\n    raise ValueError('mine')\n")
    with pytest.raises(ValueError, match="mine") as caught:
        parser.main(["compare", f"{tmp_path / 'train.py'}:workload"])
    assert caught.traceback[-1].path.name == "train.py"


def test_a_missing_extra_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr("headway.lab.errors.find_spec", lambda name: name != "loky")
    assert parser.main(["compare", "digits"]) == 2
    assert capsys.readouterr().err.endswith("pip install 'headway[lab]'\n")


@pytest.mark.parametrize(
    ("version", "message"),
    [((3, 14), "pip install 'headway[ray]'"), ((3, 15), "Ray has no build for Python 3.15")],
)
def test_a_missing_ray_gets_one_line_and_no_folder(monkeypatch, capsys, tmp_path, version, message):
    monkeypatch.setattr("headway.lab.errors.find_spec", lambda name: name != "ray")
    monkeypatch.setattr("headway.lab.errors.sys", SimpleNamespace(version_info=version))
    assert parser.main(["compare", "digits", "--ray=local", f"--out={tmp_path / 'study'}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "study").exists()


def test_help_imports_nothing_heavy_and_lists_what_there_is():
    output = run_python("""
        import contextlib, sys
        from headway.lab.cli.parser import main
        for command in "compare", "bench":
            with contextlib.suppress(SystemExit):
                main([command, "--help"])
        assert not {"torch", "numpy", "rich"} & set(sys.modules)
    """)
    assert all(name in re.sub(r"\s", "", output) for name in [*workloads.WORKLOADS, *bench.MODELS])


@pytest.mark.slow
def test_bench_prints_every_ratio(capsys, monkeypatch):
    monkeypatch.setattr(bench, "first_steps", lambda: (2.0, 0.1))
    assert parser.main(["bench", "--models=logreg", "--rounds=1"]) == 0
    printed = capsys.readouterr().out
    assert all(len(re.findall(rf"{a} / {b} +\d", printed)) == 2 for a, b in bench.RATIOS)


@pytest.mark.parametrize(
    ("name", "count"), [("densenet", 769_162), ("resnet50", 25_557_032), ("gpt2", 124_439_808)]
)
def test_benchmark_models_have_their_published_sizes(name, count):
    with torch.device("meta"):
        assert sum(param.numel() for param in bench.MODELS[name][0]().parameters()) == count
