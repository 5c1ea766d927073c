"""Process-wide settings: the compilation cache, the cores, and the share of a GPU's memory."""

import functools
import os
import sys
import time
from pathlib import Path

from tropism.utils.errors import TropismError, warn
from tropism.utils.parsing import read_number

IMPORT_TIME = time.time()
"""When this process began to import Tropism."""

_CACHE_VARIABLE = "TROPISM_CACHE"
_CACHE_BYTES = 2**29
_MIN_COMPILE_SECONDS = 0.2
"""A program that compiles faster than this is not cached."""


def configure(
    *, cache: bool | str | os.PathLike[str] | None = None, memory_share: float | None = None
) -> None:
    """Configure this process and its child processes. Call it before anything uses JAX.

    Args:
        cache: The folder for compiled programs, or False for no cache. The environment variable
            `TROPISM_CACHE` does the same, with `off` for False.
        memory_share: The largest fraction of a GPU's memory to use. JAX's own default is 0.75.
    """
    share = read_number("memory_share", memory_share)
    if share is not None and not 0 < share <= 1:
        raise TropismError(f"memory_share must be above 0 and at most 1, got {memory_share!r}.")
    bridge = sys.modules.get("jax._src.xla_bridge")  # A public call would start the backend.
    started = share is not None and getattr(bridge, "backends_are_initialized", bool)()
    if started or use_cache.cache_info().currsize:
        raise TropismError("JAX has been started already. Call configure first.")
    if share is not None:
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX rejects both names at once.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(share)
    if cache is not None:
        os.environ[_CACHE_VARIABLE] = str(cache)


def available_cores() -> int:
    """Return the number of cores that this process may run on."""
    import psutil

    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
    return len(affinity()) if affinity else os.cpu_count() or 1


@functools.cache
def use_cache() -> Path | None:
    """Turn JAX's persistent cache on and return its folder, unless it is off or the user's own."""
    import jax
    import platformdirs
    from jax.experimental.compilation_cache import compilation_cache

    setting = os.environ.get(_CACHE_VARIABLE, "").strip()
    disabled = setting.lower() in ("off", "0", "false", "no", "none")
    if disabled or jax.config.values["jax_compilation_cache_dir"]:
        return None
    setting = "" if setting.lower() in ("on", "1", "true", "yes") else setting
    folder = Path(setting or platformdirs.user_cache_dir("tropism")).expanduser().absolute() / "xla"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
            raise PermissionError("others can reach it, and whoever writes there can run code")
        if not os.access(folder, os.W_OK):
            raise PermissionError("it cannot be written")
        _remove_torn_entries(folder)
    except OSError as error:
        warn(
            f"Compiled programs are not kept in {folder}: {error}. Set {_CACHE_VARIABLE} to a "
            "folder of your own, or to off."
        )
        return None
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX may have recorded that there is no cache.
    return folder


def _remove_torn_entries(folder: Path) -> None:
    """Delete cache entries that a kill or a full disk left incomplete, checking each only once.

    JAX writes an entry in place and never replaces it, so an incomplete one is recompiled in every
    run. It then writes the entry's access time, and stores no other entry while that is missing.
    """
    import filelock
    from jax._src.compilation_cache import decompress_executable

    stamp, lock = folder / ".checked", filelock.FileLock(folder / ".lockfile", timeout=10)
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    with lock:  # JAX holds the same lock while it writes.
        written = {entry: entry.stat().st_mtime_ns for entry in folder.glob("*-cache")}
    unchecked = [entry for entry, time in written.items() if time > checked]
    for entry in unchecked:
        access_time = entry.with_name(entry.name.removesuffix("-cache") + "-atime")
        with lock:
            try:
                access_time.stat()
                decompress_executable(entry.read_bytes())
            except Exception:  # The class of the error depends on JAX's choice of compression.
                entry.unlink(missing_ok=True)
                access_time.unlink(missing_ok=True)
    if unchecked:
        stamp.touch()
        os.utime(stamp, ns=(max(written.values()),) * 2)
