"""Lets code that was written for torch's optimizers reset ours.

It zeroes the levels by name, and knows nothing of trends. One that was left over would be divided
by almost nothing, which makes steps of thousands of times the learning rate.
"""

from dataclasses import replace

from headway.rules.program import Program, rewritten
from headway.rules.symbols import at_least, minimum
from headway.rules.tracing import State

_MARK = "restarted"


def restart_trends(state: State, base: str, *names: str) -> None:
    """Drop the trends of `names` wherever the slot `base` is not positive."""
    is_live = minimum(at_least(state[base] * 1e38, 0), 1)  # `where` would slow the portable engine
    for name in names:
        state[f"{name}_trend"] = replace(state[f"{name}_trend"] * is_live, name=_MARK)


def without_restarts(program: Program) -> Program:
    """For where they would cost time and serve nobody."""
    outputs = rewritten(
        program.outputs, lambda x: x.args[0] if x.args and x.name == _MARK else None
    )
    return replace(program, outputs=tuple(outputs))
