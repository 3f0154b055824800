import json
from dataclasses import replace
from pathlib import Path

import toy

from headway import lab

TOY = Path(toy.__file__)


def compare(out, optimizers=("adam", "sgd"), workload=None, **options):
    """A study of a few seconds at most; `workload` holds changes to the toy one."""
    options = {"trials": 2, "seeds": 2, "evaluations": 2, "threads": 1, "progress": False} | options
    return lab.compare(replace(toy.workload, **workload or {}), optimizers, out=out, **options)


def curves_in(folder):
    return {
        path.name: json.loads(path.read_text())["curves"]
        for path in (folder / "runs").glob("*.json")
    }
