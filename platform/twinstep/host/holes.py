"""Fills the holes that a compiler leaves in glibc's heap, so that `malloc` need not search them.

XLA's CPU kernels allocate as they run. After a compilation, a step took up to 1.6 times as long as
with the same program from the cache.
"""

import ctypes

_SIZES = (2**16, 2**13, 2**10)
"""Holds the sizes of the plugs. Smaller holes are found without a search."""
_RUN = 16
"""Sets how many plugs in a row show that only holes for larger blocks are left."""
_HEADER = 16


class Plugs:
    def __init__(self) -> None:
        self._libc, self._blocks = ctypes.CDLL(None), list[int]()

    def insert(self) -> None:
        """Relies on `malloc` to take the smallest hole that fits. It stops at the heap's end."""
        self._libc.malloc.restype = self._libc.sbrk.restype = ctypes.c_void_p
        self._libc.free.argtypes, self._libc.sbrk.argtypes = [ctypes.c_void_p], [ctypes.c_ssize_t]
        end = self._libc.sbrk(0)
        for size in _SIZES:
            run = previous = 0
            while run < _RUN and previous < end and (block := self._libc.malloc(size)):
                run = run + 1 if block == previous + size + _HEADER else 0
                self._blocks.append(previous := block)

    def remove(self) -> None:
        while self._blocks:
            self._libc.free(self._blocks.pop())
