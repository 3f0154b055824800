"""Builds a wheel and runs it outside the checkout, with and without each extra's packages.

Downloading torch again would take minutes, so packages come from this environment: each case sees
only the wheel and what its requirements lead to.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

STEP = """
import torch, headway
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
for kind in headway.AdamWT, headway.Acutum, headway.MuonT:
    model(torch.ones(4)).sum().backward()
    (optimizer := kind(model if kind is headway.MuonT else model.parameters())).step()
print(optimizer.engines(), headway.__file__)
"""
UPDATE = """
import headway.optax, jax.numpy as jnp
optimizer = headway.optax.acutum(0.5)
print(optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))[0])
"""
COMPARE = ["compare", "digits", "--trials", "1", "--seeds", "2", "--steps", "5"]
WITHOUT_RAY = "no build for Python" if sys.version_info >= (3, 15) else "pip install 'headway[ray]'"
# For each extra: the arguments to Python, and what must be printed.
CASES = {
    "": [
        (["-c", STEP], "numba for 4 tensors"),
        (["-c", UPDATE], "pip install 'headway[jax]'"),
        (["-m", "headway", *COMPARE], "pip install 'headway[lab]'"),
        (["-c", "from headway.lab import compare"], "pip install 'headway[lab]'"),
    ],
    "lab": [
        (["-m", "headway", *COMPARE], "report.html"),
        (["-m", "headway", *COMPARE, "--ray", "local"], WITHOUT_RAY),
    ],
    "jax": [(["-c", UPDATE], "[-0.5]")],
}


def required(package, extra, found):
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for each in ("", *requirement.extras):
                if (requirement.name, each) not in found:
                    found[requirement.name, each] = distribution(requirement.name)
                    required(found[requirement.name, each], each, found)
    return found


def link_files(package, site):
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))


with tempfile.TemporaryDirectory() as name:
    folder, root = Path(name), Path(__file__).parents[1]
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, root], check=True
    )
    for extra, cases in CASES.items():
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(site := folder / f"site-{extra}")
        ours = PathDistribution(next(site.glob("*.dist-info")))
        for package in required(ours, extra, {}).values():
            link_files(package, site)
        for arguments, expected in cases:
            output = subprocess.run(
                [sys.executable, "-S", *arguments],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(site)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            ).stdout
            assert expected in output, output
        print(f"headway[{extra}] works" if extra else "headway works")
