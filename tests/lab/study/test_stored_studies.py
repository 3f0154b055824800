"""Studies written by released versions. These files must never be regenerated."""

import json
import shutil

import pytest
from helpers import ROOT
from studies import compare, curves_in

from headway import lab
from headway.lab.cli import parser

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("*/study")), ids=lambda path: path.parent.name
)
def test_a_study_opens_whole(folder):
    result, saved = lab.load(folder), json.loads((folder / "results.json").read_text())
    assert [run.curves for run in result.runs] == [run["curves"] for run in saved["runs"]]
    for standing, old in zip(result.standings.values(), saved["standings"], strict=True):
        assert (standing.scores, standing.source) == (old["scores"], old["source"])
        assert standing.settings == old["settings"]
        assert standing.interval == pytest.approx(old["interval"])


def test_a_format_1_study_is_reported_with_a_warning_and_is_not_grown(tmp_path, capsys):
    folder = shutil.copytree(STORED / "format-1" / "study", tmp_path / "study")
    assert parser.main(["report", str(folder)]) == 0
    for text in capsys.readouterr().out, (folder / "report.html").read_text():
        assert "leave out how far each search fell short" in " ".join(text.split())
    with pytest.raises(lab.LabError, match=r"format 1.*use another folder"):
        compare(folder)
    assert curves_in(folder) == curves_in(STORED / "format-1" / "study")
