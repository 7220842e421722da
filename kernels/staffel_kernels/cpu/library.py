"""The compiled library and the signatures of its functions. ctypes releases the GIL in each."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from functools import cache

from staffel_kernels import cpu_library

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "staffel_instruction_sets": (c_char_p, []),
    "staffel_has_bf16_dot": (c_bool, []),
    "staffel_pool_create": (c_void_p, []),
    "staffel_pool_resize": (None, [c_void_p, c_int64]),
    "staffel_pool_share": (None, [c_void_p, c_void_p, c_int64]),
    "staffel_pool_thread_count": (c_int, [c_void_p]),
    "staffel_pool_destroy": (None, [c_void_p]),
    "staffel_set_time_slice": (None, [c_int64]),
    "staffel_run": (c_char_p, [c_void_p, c_void_p, c_int64]),
    "staffel_pack": (c_int64, [c_void_p, c_int64, c_void_p, c_int64, c_int64, c_int64]),
    "staffel_pack_int16": (c_int64, [c_void_p, c_bool, c_void_p, c_int64, c_int64, c_int64]),
    "staffel_read_block": (None, [c_void_p, c_int64, c_void_p]),
    "staffel_write_block": (None, [c_void_p, c_int64, c_void_p]),
}


@cache
def load_library() -> ctypes.CDLL:
    if not cpu_library.is_built():
        raise cpu_library.LibraryNotBuiltError
    library = ctypes.CDLL(str(cpu_library.LIBRARY_PATH))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def instruction_sets() -> list[str]:
    """List the kernel builds that this processor can run, fastest first. All are bit-identical."""
    names: bytes = load_library().staffel_instruction_sets()
    return names.decode().split()


def has_bf16_dot() -> bool:
    """Whether this processor has AVX-512's dot product of bf16 pairs."""
    return "avx512" in instruction_sets() and bool(load_library().staffel_has_bf16_dot())


def set_time_slice(seconds: float) -> None:
    """Ask Linux for this time slice, for the calling thread and those that it starts."""
    load_library().staffel_set_time_slice(round(seconds * 1e9))
