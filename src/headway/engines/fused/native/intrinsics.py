"""Lets Numba's functions call torch and Python, and read memory by its address.

Calls go by name, since addresses differ between processes. A Python object is passed as its id.
"""

from typing import Any

from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from headway.engines.fused.native.libtorch import HANDLE_OFFSET

I32, I64 = ir.IntType(32), ir.IntType(64)

# Leaving out wrappers and reference counting, which none of this needs, halves the compile time.
# Once functions are inlined, it is plain that none raises, and no call to Numba's runtime is left.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "forceinline": True}
helper = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def exported(function: Any) -> Any:
    """Compile a function of 64-bit integers, with C's way of calling."""
    arguments = [types.int64] * function.__code__.co_argcount
    return cfunc(types.void(*arguments), **_OPTIONS)(function)


def call_by_name(builder: Any, name: str, args: list[Any], returns: Any = None) -> Any:
    signature = ir.FunctionType(returns or ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _getter(name: str, answer: Any = I64) -> Any:
    """`aoti_torch_get_<name>` as a function of a handle, which gives -1 if torch refuses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out = cgutils.alloca_once(builder, answer)
        status = call_by_name(builder, f"headway_get_{name}", [args[0], out], I32)
        return builder.select(
            cgutils.is_true(builder, status), I64(-1), builder.sext(builder.load(out), I64)
        )

    return intrinsic(lambda context, handle: (types.int64(types.int64), emit))


def _predicate(name: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        answer = call_by_name(builder, f"headway_{name}", list(args), ir.IntType(8))
        return builder.trunc(answer, ir.IntType(1))

    return intrinsic(lambda context, handle: (types.boolean(types.int64), emit))


def _function(name: str | None) -> Any:
    """A C function that is called with a tuple of integers. With no name, its address leads."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        args = cgutils.unpack_tuple(builder, values[0])
        if name:
            return call_by_name(builder, f"headway_{name}", args, I64)
        kind = ir.FunctionType(I64, [I64] * (len(args) - 1))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return intrinsic(
        lambda context, args: (types.int64(types.UniTuple(types.int64, len(args))), emit)
    )


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return intrinsic(lambda context, address: (pointer(types.int64), emit))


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

call, parallel_for = _function(None), _function("parallel_for")
# These need the interpreter's lock.
get_item, set_item = _function("PyList_GetItem"), _function("PyList_SetItem")
from_integer = _function("PyLong_FromLongLong")

integers, doubles = _pointer_to(types.int64), _pointer_to(types.float64)


def _word(builder: Any, address: Any, offset: Any) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, offset), I64.as_pointer()))


@intrinsic
def data_of(context: Any, array: Any) -> Any:
    """Where a NumPy array's elements start. Its C interface fixes where that is kept."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _word(builder, args[0], I64(HANDLE_OFFSET))

    return types.int64(types.int64), emit


@intrinsic
def size_of(context: Any, array: Any, axis: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = _word(builder, args[0], I64(HANDLE_OFFSET + 16))
        return _word(builder, shape, builder.mul(args[1], I64(8)))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def increment(context: Any, address: Any) -> Any:
    """Add one to a 32-bit count that other threads may share."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", builder.inttoptr(args[0], I32.as_pointer()), I32(1), "monotonic")

    return types.void(types.int64), emit


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call_by_name(builder, "llvm.prefetch.p0", [pointer, I32(0), I32(3), I32(1)])


@intrinsic
def prefetch(context: Any, addresses: Any) -> Any:
    """Ask for the memory at a tuple of addresses, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for address in cgutils.unpack_tuple(builder, args[0]):
            emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))

    return types.void(addresses), emit
