"""Memory limits are read from the machine and from every cgroup above the process."""

import pytest

from radiance_hooks.formats.checkpoint.memory import Budget, host_budgets, pinned_size, size_text

GIB = 1 << 30
V2 = "cgroup2 cgroup2 rw", "0::/pod/box", "memory.max", "memory.current", "", "max"
V1 = (
    "cgroup cgroup rw,memory",
    "5:cpu:/other\n4:memory:/pod/box",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_",
    "9223372036854771712",
)


@pytest.mark.parametrize("root", ["/", "/pod"], ids=["host's view", "container's view"])
@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
def test_a_parents_limit_counts_and_cached_files_are_available(tmp_path, version, root):
    mount, membership, limit, use, prefix, unlimited = version
    pod = "cgroup/pod" if root == "/" else "cgroup"
    for name, text in {
        "proc/meminfo": f"MemTotal: {512 << 20} kB\nMemAvailable: {500 << 20} kB\n",
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": f"1 0 0:1 / / rw - ext4 a rw\n2 1 0:2 {root} {tmp_path}/cgroup rw shared:9 - {mount}",
        f"{pod}/box/{limit}": unlimited,
        f"{pod}/box/{use}": GIB,
        f"{pod}/{limit}": 64 * GIB,
        f"{pod}/{use}": 60 * GIB,
        f"{pod}/memory.stat": f"{prefix}active_file {20 * GIB}\n{prefix}inactive_file {30 * GIB}\nshmem {GIB}",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    machine, container = host_budgets(tmp_path / "proc")
    assert machine[1:] == (512 * GIB, 500 * GIB)
    assert container[1:] == (64 * GIB, 54 * GIB) and f"{pod}/{limit}" in container.name


def test_this_machine_and_one_without_proc(tmp_path):
    assert host_budgets() and all(0 < budget.available <= budget.total for budget in host_budgets())
    assert host_budgets(tmp_path) == []


def test_the_real_table_against_a_hosts_memory(monkeypatch):
    table = 320_001_536 * 160 * 2
    for variable in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(variable, raising=False)
    assert size_text(table) == "95.4 GiB" and pinned_size(table) == pinned_size(128 * GIB) == 128 * GIB
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "pinned_max_round_threshold_mb:1024")
    assert pinned_size(table) == table
    assert not Budget("", 128 * GIB, 90 * GIB).holds(table)
    assert Budget("", 128 * GIB, 50 * GIB).holds(table // 2, 2)  # the other rank came first
    assert not Budget("", 64 * GIB, 60 * GIB).holds(table // 2, 2)
