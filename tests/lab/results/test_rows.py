"""Taking a study's runs elsewhere."""

import csv

import pandas as pd
import polars as pl
import pytest
import torch
from studies import compare

from headway import lab

pytestmark = pytest.mark.usefixtures("quick_reports")


def test_rows_suit_pandas_and_polars_and_reach_the_callback_once_each(tmp_path):
    odd = lab.Contender("odd", torch.optim.SGD, {"lr": [1e12, 1], "foreach": [None, True]})
    told, changes = [], {"test": [(torch.ones(2, 6), torch.ones(2).long())]}
    result = compare(tmp_path, ["adam", odd], changes, trials=4, on_run=told.append)
    rows = result.rows()
    assert len({tuple((key, type(x)) for key, x in row.items()) for row in rows}) == 1
    assert pl.DataFrame(rows, infer_schema_length=1).shape == pd.DataFrame(rows).shape
    assert sorted(map(repr, told)) == sorted(map(repr, rows))
    table = pd.DataFrame(rows).query("optimizer == 'odd'")
    assert table.query("phase == 'final'")["test/loss"].tolist() == result.standings["odd"].scores
    assert set(table.query("lr == 1e12")["status"]) == {"diverged"}
    compare(tmp_path, ["adam", odd], changes, trials=4, seeds=3, on_run=told.append)
    assert len(told) == len(rows) + 2


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", "\t=a", "1e5", 'β, "two"\nlines'])
def test_names_stay_text_in_a_spreadsheet(tmp_path, name):
    result = compare(tmp_path, [lab.built_in("sgd", name), "adam"])
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["optimizer"] == (name if name[0] == "β" else f"'{name}")
    assert [float(x["validation/loss"]) for x in rows] == [
        x["validation/loss"] for x in result.rows()
    ]
