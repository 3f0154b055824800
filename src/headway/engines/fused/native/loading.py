"""Gives a compiled function's address, from the cache if any process has compiled it before."""

import ctypes
import hashlib
import os
import platform
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import binding as llvm

from headway.engines.fused.native import cache as disk
from headway.engines.fused.native.libtorch import SYMBOLS

_FUSED = Path(__file__).parents[1]
_CALLS_NUMBA = re.compile(r"^declare [^@]*@(?!llvm\.|headway_|powf?\()", re.MULTILINE)
_KEPT: list[Any] = []  # what owns the code, which must never be freed

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
for _name, _address in SYMBOLS.items():
    llvm.add_symbol(f"headway_{_name}", _address)


def address_of(module: str, name: str, *args: Any, detail: str = "") -> int:
    """`name(*args)`, in a module of `fused`, compiles it. `detail` tells different `args` apart."""

    def build() -> bytes:
        _KEPT.append(function := getattr(_source(module), name)(*args))
        fresh.append(function.address)
        if _CALLS_NUMBA.search(function.inspect_llvm()):
            return b""  # a process that only loads it would not find what it calls
        try:  # as Numba's own cache does, which would take most of a second to start
            code: bytes = function._library.serialize_using_object_code()[2][0]
        except (AttributeError, ValueError, RuntimeError):
            return b""
        return f"{function.native_name}\0".encode() + code

    fresh: list[int] = []
    symbol, _, code = _cached(f"{module}.{name}({detail})", build).partition(b"\0")
    return fresh[0] if fresh else _link(symbol.decode(), code)


def function(
    module: str, name: str, *arguments: Any, holds_lock: bool = True
) -> Callable[..., None]:
    """A function to call from Python, with or without the interpreter's lock."""
    kind = ctypes.PYFUNCTYPE if holds_lock else ctypes.CFUNCTYPE
    compiled: Callable[..., None] = kind(None, *arguments)(address_of(module, name))
    return compiled


def processor_features() -> str:
    """Those that Numba compiles for, which a user can set."""

    def ask() -> bytes:
        context = import_module("numba.core.registry").cpu_target.target_context
        return f"features {context.codegen().magic_tuple()[2]}".encode()

    return _cached("features", ask).decode()


def _cached(what: str, build: Callable[[], bytes]) -> bytes:
    key = hashlib.sha256(_surroundings() + what.encode()).hexdigest()
    if kept := disk.read(key):
        return kept
    # An upgrade in mid-run could have given this process another generator than the key names.
    if (content := build()) and _surroundings() == _surroundings.__wrapped__():
        disk.write(key, content)
    return content


def _source(module: str) -> Any:
    return import_module(f"headway.engines.fused.{module}")


@cache
def _surroundings() -> bytes:
    """All else that the code depends on: our generator, the processor and the libraries."""
    facts = [
        *(path.read_bytes() for path in sorted(_FUSED.rglob("*.py"))),
        *(version(name) for name in ("numba", "llvmlite")),
        (
            np.__version__,
            torch.__version__,
            torch.version.git_version,
            sys.version,
            platform.system(),
        ),
        (
            llvm.get_process_triple(),
            llvm.get_host_cpu_name(),
            llvm.get_host_cpu_features().flatten(),
        ),
        sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_")),
    ]
    return hashlib.sha256(repr(facts).encode()).digest()


def _link(symbol: str, code: bytes) -> int:
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    _KEPT.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
