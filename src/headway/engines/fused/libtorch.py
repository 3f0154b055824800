"""Torch's C interface, made callable from compiled code.

Asking a tensor about itself costs about 3 ns here and 50 to 100 ns from Python, which is what
lets every step check every tensor. Importing this module raises ImportError on a torch that lacks
a function, or whose tensor objects are laid out in another way.
"""

import ctypes
import sys
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)

# Elsewhere than Windows, a look-up in the extension module also searches what it links to.
_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)

# The C interface takes a pointer to an `at::Tensor`, which follows the Python object's header.
HANDLE_OFFSET = object.__basicsize__
_probe = torch.empty(0, device="cpu")
if ctypes.c_void_p.from_address(id(_probe) + HANDLE_OFFSET).value != _probe._cdata:
    raise ImportError(f"torch {torch.__version__} lays out its tensor objects in an unknown way")


def _address(name: str, library: ctypes.CDLL = _library) -> int:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise ImportError(f"torch {torch.__version__} does not export {name}") from None


def constant(name: str) -> int:
    """One of the C interface's codes, such as "dtype_float32"."""
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(_address(f"aoti_torch_{name}"))())


def _call(builder: Any, address: Any, returns: Any, args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(builder.inttoptr(address, signature.as_pointer()), args)


def _getter(name: str, answer: Any = I64) -> Any:
    """`aoti_torch_get_<name>` as a function of a handle, which gives -1 if torch refuses."""
    address = I64(_address(f"aoti_torch_get_{name}"))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out = cgutils.alloca_once(builder, answer)
        failed = cgutils.is_true(builder, _call(builder, address, I32, [args[0], out]))
        return builder.select(failed, I64(-1), builder.sext(builder.load(out), I64))

    return intrinsic(lambda context, handle: (types.int64(types.int64), emit))


def _predicate(name: str) -> Any:
    """`at::native::<name>`: the C interface does not tell these flags."""
    windows, others = (
        f"?{name}@native@at@@YA_NAEBVTensor@2@@Z",
        f"_ZN2at6native{len(name)}{name}ERKNS_6TensorE",
    )
    address = I64(_address(windows if sys.platform == "win32" else others))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.trunc(_call(builder, address, ir.IntType(8), args), ir.IntType(1))

    return intrinsic(lambda context, handle: (types.boolean(types.int64), emit))


get_layout = _getter("layout", I32)
get_device_type = _getter("device_type", I32)
get_device_index = _getter("device_index", I32)
get_dtype = _getter("dtype", I32)
get_dim = _getter("dim")
get_numel = _getter("numel")
get_sizes = _getter("sizes")
get_strides = _getter("strides")
get_storage_size = _getter("storage_size")
get_storage_offset = _getter("storage_offset")
get_data_ptr = _getter("data_ptr")
is_neg = _predicate("is_neg")
is_conj = _predicate("is_conj")
is_inference = _predicate("is_inference")

PARALLEL_FOR = _address("torch_parallel_for")  # (begin, end, grain, worker, context)
LIST_ITEM = _address("PyList_GetItem", ctypes.pythonapi)  # (list, index); needs the GIL


@intrinsic
def call(context: Any, address: Any, args: Any) -> Any:
    """Call the C function at `address` with a tuple of integers or addresses."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, values[0], I64, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(args))), emit


def call_intrinsic(builder: Any, name: str, args: list[Any], returns: Any = None) -> Any:
    signature = ir.FunctionType(returns or ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call_intrinsic(builder, "llvm.prefetch.p0", [pointer, I32(0), I32(3), I32(1)])


@intrinsic
def prefetch(context: Any, addresses: Any) -> Any:
    """Ask for the memory at a tuple of addresses, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for address in cgutils.unpack_tuple(builder, args[0]):
            emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))

    return types.void(addresses), emit


@intrinsic
def integers(context: Any, address: Any) -> Any:
    """A pointer to the 64-bit integers at an address."""
    pointer = types.CPointer(types.int64)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64), emit
