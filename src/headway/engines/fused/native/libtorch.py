"""What compiled code calls in torch and in Python, and how it finds its way around a tensor.

Asking a tensor about itself costs about 3 ns there and 50 to 100 ns from Python, which is what
lets every step check every tensor. Importing this module raises ImportError on a torch that lacks
a function, or whose tensor objects are laid out in another way.
"""

import ctypes
import sys

import torch

# Elsewhere than Windows, a look-up in the extension module also searches what it links to.
_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)

# The C interface takes a pointer to an `at::Tensor`, which follows the Python object's header.
HANDLE_OFFSET = object.__basicsize__
STORAGE, VERSION = 2, 5  # words of a TensorImpl; if torch moves them, only speed is lost
COUNT_OFFSET = 16  # bytes into a version counter


def _word(address: int, index: int = 0) -> int:
    return ctypes.c_int64.from_address(address + 8 * index).value


def _address(name: str, library: ctypes.CDLL = _library) -> int:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise ImportError(f"torch {torch.__version__} does not export {name}") from None


def constant(name: str) -> int:
    """One of the C interface's codes, such as "dtype_float32"."""
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(_address(f"aoti_torch_{name}"))())


def _predicate(name: str) -> int:
    """`at::native::<name>`: the C interface does not tell these flags."""
    if sys.platform == "win32":
        return _address(f"?{name}@native@at@@YA_NAEBVTensor@2@@Z")
    return _address(f"_ZN2at6native{len(name)}{name}ERKNS_6TensorE")


@torch.inference_mode(False)
def _can_count_versions() -> bool:
    """Whether the version counter is where we expect. Its pointer is told by who shares it."""
    tensor = torch.empty(0, device="cpu")
    if _word(id(tensor) + HANDLE_OFFSET) != tensor._cdata:
        raise ImportError(
            f"torch {torch.__version__} lays out its tensor objects in an unknown way"
        )
    with torch.inference_mode():
        uncounted = torch.empty(0, device="cpu")
    others = tensor.detach(), tensor.data, uncounted
    own, shared, apart, absent = (_word(x._cdata, VERSION) for x in (tensor, *others))
    if not (own == shared != apart and own and apart and not absent):
        return False
    torch.autograd.graph.increment_version([tensor] * 77)
    return ctypes.c_uint32.from_address(own + COUNT_OFFSET).value == tensor._version == 77


CAN_COUNT_VERSIONS = _can_count_versions()
_GETTERS = (
    "layout device_type device_index dtype dim numel sizes strides storage_size storage_offset"
)
_PYTHONS = "PyList_GetItem", "PyList_SetItem", "PyLong_FromLongLong"
SYMBOLS = {
    **{f"get_{x}": _address(f"aoti_torch_get_{x}") for x in [*_GETTERS.split(), "data_ptr"]},
    **{name: _predicate(name) for name in ("is_neg", "is_conj", "is_inference")},
    **{name: _address(name, ctypes.pythonapi) for name in _PYTHONS},
    "parallel_for": _address("torch_parallel_for"),  # (begin, end, grain, worker, context)
}
