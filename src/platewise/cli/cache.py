"""JAX's compilation cache, in a folder that only this user can write to."""

import contextlib
import os
from pathlib import Path

_MAX_BYTES = 256 * 2**20


def folder() -> Path | None:
    """Return the private cache folder, or None if there cannot be one.

    Whoever can write to the cache can run code as its user.
    """
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        path = (base if base.is_absolute() else Path.home() / ".cache") / "platewise"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.lstat()
    except OSError, RuntimeError:
        return None
    shared = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return None if shared or not os.access(path, os.W_OK) else path


def enable() -> None:
    """Keep compiled programs between runs, unless the user has set up a cache already.

    JAX reads these variables when it is imported, which this must not wait for.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (path := folder()) is not None:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(path)
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(_MAX_BYTES)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def handles(warning: str) -> bool:
    """Tell whether this is JAX's complaint about the private cache, and if so repair that.

    A signal or a full disk can leave half an entry, which JAX would never replace, so the cache
    is emptied. Waiting too long for another process's lock harms no entry, so that is let pass.
    """
    path = folder() if "persistent compilation cache entry" in warning else None
    if path is None or os.environ.get("JAX_COMPILATION_CACHE_DIR") != str(path):
        return False
    if "': Timeout: " in warning:
        return True
    for entry in [*path.glob("*-cache"), *path.glob("*-atime")]:
        with contextlib.suppress(OSError):
            entry.unlink()
    return True
