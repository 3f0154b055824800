"""Imports run one way."""

import re
from pathlib import Path

import pytest

import headway

MAY_IMPORT = {
    "rules": set(),
    "engines": {"rules"},
    "optim": {"rules", "engines"},
    "optax": {"rules"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    files = (Path(headway.__file__).parent / package).rglob("*.py")
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    imported = re.findall(r"^\s*(?:from|import) headway(?:\.| import )(\w+)", source, re.M)
    assert set(imported) - {package} == MAY_IMPORT[package]
