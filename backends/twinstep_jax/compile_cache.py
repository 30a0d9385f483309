"""Keeps compiled programs on disk, where all processes can find the same ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from twinstep.errors import listing
from twinstep.host.cache import cache_folder
from twinstep.host.sharing import ranks_apart

_config: Any = jax.config


def choose_folder() -> None:
    if not _config.jax_compilation_cache_dir:
        _config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        _config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def keep_if_shared(rank: int, gather: Callable[[Any], list[Any]]) -> list[str]:
    """Turns the cache off on all ranks unless they share it, and then returns a notice.

    Only rank 0 writes to it. On GPUs the ranks divide the tuning of a program's kernels among them,
    so those that compile would wait for ever for one that found the program in its cache.
    """
    folder, wanted = _config.jax_compilation_cache_dir, _config.jax_enable_compilation_cache
    if not wanted or "://" in folder:
        return []
    _config.update("jax_enable_compilation_cache", False)  # Gathering compiles programs too.
    if apart := ranks_apart(Path(folder), rank, gather):
        return [
            f"Compiled programs are not kept, because rank(s) {listing(apart)} do not find what "
            f"rank 0 writes in {folder}. Set JAX_COMPILATION_CACHE_DIR to a folder that all share."
        ]
    _config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()  # JAX remembers that it was off.
    return []
