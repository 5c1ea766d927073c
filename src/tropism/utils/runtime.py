"""Settings of the whole process: the compilation cache, and the share of a GPU's memory.

Importing this module does not import JAX.
"""

import functools
import os
import sys
import warnings
from pathlib import Path

from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_number

_CACHE = "TROPISM_CACHE"
_CACHE_BYTES = 2**29
_SLOW_SECONDS = 0.2
"""A program that compiles faster than this is not kept."""


def configure(
    *, cache: bool | str | os.PathLike[str] | None = None, memory_share: float | None = None
) -> None:
    """Set up the process, and those that it starts. Call it before anything uses JAX.

    Args:
        cache: The folder for compiled programs, or False for no cache. The environment variable
            `TROPISM_CACHE` does the same, with `off` for False.
        memory_share: The most of a GPU's memory to take. JAX's own default is 0.75.
    """
    share = read_number("memory_share", memory_share)
    if share is not None and not 0 < share <= 1:
        raise TropismError(f"memory_share must be above 0 and at most 1, got {memory_share!r}.")
    bridge = sys.modules.get("jax._src.xla_bridge")  # No public call asks without starting it.
    claimed = share is not None and getattr(bridge, "backends_are_initialized", bool)()
    if claimed or use_cache.cache_info().currsize:
        raise TropismError("JAX has been started already. Call configure first.")
    if share is not None:
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # Its former name. JAX refuses both.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(share)
    if cache is not None:
        os.environ[_CACHE] = str(cache)


@functools.cache
def use_cache() -> None:
    """Turn JAX's persistent cache on, unless the user has turned it off or set up their own."""
    import jax
    import platformdirs
    from jax.experimental.compilation_cache import compilation_cache

    given = os.environ.get(_CACHE, "").strip()
    if (
        given.lower() in ("off", "0", "false", "no", "none")
        or jax.config.values["jax_compilation_cache_dir"]
    ):
        return
    given = "" if given.lower() in ("on", "1", "true", "yes") else given
    folder = Path(given or platformdirs.user_cache_dir("tropism")).expanduser().absolute() / "xla"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
            raise PermissionError("others can reach it, and whoever writes there can run code")
        if not os.access(folder, os.W_OK):
            raise PermissionError("it cannot be written")
        _remove_torn_entries(folder)
    except OSError as error:
        warnings.warn(
            f"Compiled programs are not kept in {folder}: {error}. Set {_CACHE} to a folder of "
            "your own, or to off.",
            TropismWarning,
            stacklevel=1,
        )
        return
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _SLOW_SECONDS)
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX may have found earlier that there was none.


def _remove_torn_entries(folder: Path) -> None:
    """Delete the entries that a kill or a full disk left incomplete. Each is checked only once.

    JAX writes an entry in place and never replaces it, so a torn one would be compiled in every
    run. It then writes the entry's time of use, and while that is missing it can store no other.
    """
    import filelock
    from jax._src.compilation_cache import decompress_executable

    stamp, lock = folder / ".checked", filelock.FileLock(folder / ".lockfile", timeout=10)
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    with lock:  # JAX holds the same lock while it writes.
        written = {entry: entry.stat().st_mtime_ns for entry in folder.glob("*-cache")}
    unchecked = [entry for entry, time in written.items() if time > checked]
    for entry in unchecked:
        used = entry.with_name(entry.name.removesuffix("-cache") + "-atime")
        with lock:
            try:
                used.stat()
                decompress_executable(entry.read_bytes())
            except Exception:  # The class of the error depends on JAX's choice of compression.
                entry.unlink(missing_ok=True)
                used.unlink(missing_ok=True)
    if unchecked:
        stamp.touch()
        os.utime(stamp, ns=(max(written.values()),) * 2)
