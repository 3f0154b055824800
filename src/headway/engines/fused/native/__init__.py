"""Machine code for the CPU, which Numba compiles once and later processes only load.

`loading` finds a function in the `cache` or has it compiled. `libtorch` names what that code calls,
and `intrinsics` lets Numba's functions call it. Numba is imported only to compile.
"""
