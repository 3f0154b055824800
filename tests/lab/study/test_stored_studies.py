"""Studies written by released versions. These files must never be regenerated."""

import json

import pytest
from helpers import ROOT

from headway import lab

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("*/study")), ids=lambda path: path.parent.name
)
def test_a_study_opens_whole(folder):
    result, saved = lab.load(folder), json.loads((folder / "results.json").read_text())
    assert [run.curves for run in result.runs] == [run["curves"] for run in saved["runs"]]
    assert [x.scores for x in result.standings.values()] == [
        x["scores"] for x in saved["standings"]
    ]
