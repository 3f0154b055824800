"""Keeps Ctrl-C, or a scheduler's signal, from landing in the middle of a step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import Any

# What `signal` wraps, in enumerations that would cost a GPU's step a tenth of its host time.
signal = import_module("_signal")

# Those that programs answer by raising, or by saving a checkpoint there and then.
_NAMES = "INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "BREAK"
_SIGNALS = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Their Python handlers run when this ends. They only ever run in the main thread."""
    handlers: dict[int, Any] = {}
    caught: list[tuple[int, FrameType | None]] = []
    try:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, lambda *arguments: caught.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught:
            handlers[number](number, frame)
