"""Sets this process's threads and heap up for training on a CPU.

What the user has chosen in the environment is left as it is.
"""

import ctypes
import os
import resource

from twinstep.contracts.backend_config import BackendConfig

_SPINS = 10_000
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8
"""Are the numbers of `mallopt`'s options, in glibc's `malloc.h`."""
_USUAL_HEAP = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
"""Holds the values at which glibc settles if it is left alone."""
_SETTLING_STEPS, _MOST_GROWTH = 3, 0.25
_options: dict[int, int] = {}
"""Holds what has been set in this process."""


def tune_process() -> None:
    """Makes the settings that must precede torch's import."""
    # OpenMP's idle threads would spin for milliseconds. On a busy machine that uses up their turns
    # on the cores, and every operator then waits for a thread that is not running.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def keep_freed_memory(settings: BackendConfig) -> None:
    """Keeps what one step frees for the next, unless the settings ask to save memory.

    glibc would return large blocks to the system, which clears every page before it is used again.
    Only the main thread's heap can keep a block above 64 MB.
    """
    if may_keep_freed_memory(settings):
        _set_malloc(_MMAP_MAX, 0)
        _set_malloc(_TRIM_THRESHOLD, -1)


def give_threads_own_heaps() -> None:
    """Raises glibc's limit on heaps. Call it before threads start, as glibc reads the limit once.

    On few cores, a thread that makes steps could otherwise share the heap that XLA's compiler has
    left in pieces, where every allocation is slow.
    """
    _set_malloc(_ARENA_MAX, 8 * max(8, os.cpu_count() or 1))


def may_keep_freed_memory(settings: BackendConfig) -> bool:
    is_chosen = any(name.startswith("MALLOC_") for name in os.environ)
    is_chosen |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    saves_memory = settings.mesh[1] > 1 or settings.activation_checkpointing
    return not is_chosen and not saves_memory and hasattr(ctypes.CDLL(None), "mallopt")


class HeapGuard:
    """Undoes `keep_freed_memory` if ordinary steps go on raising the peak memory.

    Where tensors vary in shape, one step's blocks do not fit the next, and the heap would grow to
    many times its use.
    """

    def __init__(self) -> None:
        self._excused = _SETTLING_STEPS
        self._peak = self._growth = self._compilations = 0

    def excuse(self) -> None:
        """Says that memory may grow now, as for an evaluation, a save or a new phase."""
        self._excused = _SETTLING_STEPS

    def stepped(self, compilations: int) -> None:
        if _options.get(_MMAP_MAX) != 0:
            return
        if compilations != self._compilations:
            self._compilations = compilations
            self.excuse()
        before, self._peak = self._peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if self._excused:
            self._excused -= 1
            return
        self._growth += self._peak - before
        if self._growth > _MOST_GROWTH * self._peak:
            for option, value in _USUAL_HEAP.items():
                _set_malloc(option, value)


def cores_in_affinity() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def _set_malloc(option: int, value: int) -> None:
    ctypes.CDLL(None).mallopt(option, value)
    _options[option] = value
