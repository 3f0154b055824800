"""Applies `--set [NAME.]SETTING=VALUE` to the contenders."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from headway.lab.define.contenders import Contender
from headway.lab.define.space import Range
from headway.lab.errors import LabError, look_up


def changed(contenders: Sequence[Contender], change: str) -> list[Contender]:
    """With no name, the change is for every contender that has such a setting."""
    if not (match := re.fullmatch(r"\s*(?:([^=]+)\.)?(\w+)\s*=\s*(\S.*)", change)):
        raise LabError(f"--set takes the form [NAME.]SETTING=VALUE, got {change!r}")
    name, key, text = match.groups()
    chosen = [each for each in contenders if key in each.settings()] or contenders[:1]
    if name:
        chosen = [look_up("optimizer", name, {each.name: each for each in contenders})]
    return [
        each.with_settings(**{key: _read(key, text, each.settings().get(key))})
        if each in chosen
        else each
        for each in contenders
    ]


def _read(key: str, text: str, old: Any) -> Any:
    if isinstance(old, tuple):
        raise LabError(f"{key} is a pair, so set {key[:-1]}1 or {key[:-1]}2")
    if ":" in text:
        ends = list(map(_value, text.split(":")))
        if len(ends) != 2 or not all(type(end) in (int, float) for end in ends):
            raise LabError(f"a range is two numbers, as in {key}=1e-5:1e-3, got {text!r}")
        scale = old.scale if isinstance(old, Range) else "log"
        return Range(ends[0], ends[1], "linear" if scale == "log" and ends[0] <= 0 else scale)
    values = list(map(_value, text.split(",")))
    return values if len(values) > 1 else values[0]


def _value(text: str) -> Any:
    """A number, True, False or None if it is one, and otherwise the word itself."""
    try:
        return ast.literal_eval(text.strip().capitalize())
    except (ValueError, SyntaxError):
        return text.strip()
