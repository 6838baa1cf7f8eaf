"""The limits that a container or a scheduler puts on this process, by Linux's control groups.

A limit on any ancestor of the process's own group binds it too. Slurm sets its limits on the job's
group, some levels above that of the task.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath


def memory_limit(root: Path = Path("/")) -> float:
    """Return the limit in bytes, or infinity if there is none."""
    return _least(
        root,
        "memory",
        v1=lambda group: int((group / "memory.limit_in_bytes").read_text()),
        v2=lambda group: int((group / "memory.max").read_text()),
    )


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Return the limit in cores, or infinity if there is none. Every sweep asks for it."""

    def v1(group: Path) -> float:
        quota, period = ((group / f"cpu.cfs_{x}_us").read_text() for x in ("quota", "period"))
        return int(quota) / int(period)

    def v2(group: Path) -> float:
        quota, period = (group / "cpu.max").read_text().split()
        return int(quota) / int(period)

    return _least(root, "cpu", v1=v1, v2=v2)


def _least(
    root: Path, controller: str, *, v1: Callable[[Path], float], v2: Callable[[Path], float]
) -> float:
    """A group with no limit has no such file, or has `max` or -1 in it."""
    limits = [math.inf]
    for is_v2, group in _groups(root, controller):
        with contextlib.suppress(OSError, ValueError):
            limits.append((v2 if is_v2 else v1)(group))
    return min(limit for limit in limits if limit > 0)


def _groups(root: Path, controller: str) -> Iterator[tuple[bool, Path]]:
    """Yield the folder of the process's own group and of each ancestor, and whether it is of v2."""
    try:
        memberships, mounts = (
            (root / "proc/self" / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    # The one hierarchy of v2 is listed under no controller's name.
    own = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in memberships)
        for name in names.split(",")
    }
    for line in mounts:
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        is_v2 = filesystem[0] == "cgroup2"
        is_v1 = filesystem[0] == "cgroup" and controller in filesystem[-1].split(",")
        if (is_v1 or is_v2) and (path := own.get("" if is_v2 else controller)):
            # A container mounts only its own part of the hierarchy.
            top, folder = mount[3], root / mount[4].lstrip("/")
            below = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
            yield from ((is_v2, folder / each) for each in (below, *below.parents))
