"""Limits on memory and cores are those of the process's own control group and its ancestors."""

import math
import threading

import pytest

from platewise.mixed.formula import limits
from platewise.runtime import cgroups, threads

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNTS = (
    "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
    "37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "38 36 0:34 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "39 36 0:35 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
)
SYSTEMS = {
    "v2, on the job above the task": (
        "0::/slurm/job_7/step_0/task_0",
        V2_MOUNT,
        {
            "slurm/memory.max": 9000,
            "slurm/job_7/memory.max": 4000,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": 1000,
            "slurm/cpu.max": "max 100000",
            "slurm/job_7/cpu.max": "250000 100000",
            "slurm/job_7/step_0/cpu.max": "200000 50000",
        },
    ),
    "v2, in a container": ("0::/", V2_MOUNT, {"memory.max": 4000, "cpu.max": "125000 50000"}),
    "v1, on the job above the task": (
        "4:memory:/slurm/job_7/task_0\n3:cpuset:/other\n2:cpu,cpuacct:/batch/7\n0::/",
        V1_MOUNTS.format(top="/"),
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/slurm/job_7/memory.limit_in_bytes": 4000,
            "cpu,cpuacct/batch/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/batch/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/batch/7/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/batch/7/cpu.cfs_period_us": 100000,
        },
    ),
    "v1, in a container that sees the host's paths": (
        "4:memory:/docker/abc/inner\n2:cpu,cpuacct:/docker/abc",
        V1_MOUNTS.format(top="/docker/abc"),
        {
            "memory/memory.limit_in_bytes": 8000,
            "memory/inner/memory.limit_in_bytes": 4000,
            "cpu,cpuacct/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_least_limit_of_the_group_and_its_ancestors_is_found(name, tmp_path):
    membership, mounts, settings = SYSTEMS[name]
    files = {f"sys/fs/cgroup/{path}": value for path, value in settings.items()}
    files |= {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert (cgroups.memory_limit(tmp_path), cgroups.cpu_quota(tmp_path)) == (4000, 2.5)


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert cgroups.memory_limit(tmp_path) == cgroups.cpu_quota(tmp_path) == math.inf


def test_a_fit_keeps_within_both_limits(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 4000)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 2.5)
    assert (limits.memory(), threads.num_cores()) == (4000, 3)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 0.5)
    used = set(threads.in_parallel(lambda _: threading.get_ident(), range(64)))
    assert used == {threading.get_ident()}
