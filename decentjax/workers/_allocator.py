"""Have glibc keep the memory that a step on CPUs frees, so that the next needn't fault it in."""

import ctypes
import functools
import os
import platform

#: `mallopt`'s numbers for the trim threshold, the top pad and the mmap threshold. Blocks of over
#: 32 MiB are still returned at once, so this holds on to a few hundred MB at most.
_SETTINGS = {-1: 2**28, -2: 2**26, -3: 2**25}


@functools.cache
def keep_freed_memory() -> None:
    """Unless the user has settings of their own."""
    is_set = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
