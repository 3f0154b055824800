"""Lets code that was written for torch's optimizers reset ours.

It zeroes the levels by name, and knows nothing of trends. One that was left over would be divided
by almost nothing, which makes steps of thousands of times the learning rate.
"""

from headway.rules.trace.symbols import is_positive
from headway.rules.trace.tracing import State


def restart_trends(state: State, base: str, *names: str) -> None:
    """Drop the trends of `names` wherever the slot `base` is not positive."""
    is_live = is_positive(state[base])
    for name in names:
        state[f"{name}_trend"] *= is_live
