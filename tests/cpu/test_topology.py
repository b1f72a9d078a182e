import os

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.cpu.topology import format_cpus, parse_cpus, read_machine
from tests.cpu.machines import linux_only, server

pytestmark = linux_only

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 24 0:27 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "32 24 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def two_sockets(root, each=4):
    files = {
        "proc/cpuinfo": "processor\t: 0\nmodel name\t: Test CPU\nflags\t: fpu",
        "sys/devices/system/cpu/online": f"0-{4 * each - 1}",
        "sys/devices/system/node/node2/cpulist": "",  # memory without CPUs
    }
    for node in (0, 1):
        spans = (f"{first}-{first + each - 1}" for first in (node * each, (node + 2) * each))
        files[f"sys/devices/system/node/node{node}/cpulist"] = ",".join(spans)
    for cpu in range(4 * each):
        core, folder = cpu % (2 * each), f"sys/devices/system/cpu/cpu{cpu}/topology"
        files[f"{folder}/thread_siblings_list"] = f"{core},{core + 2 * each}"
        files[f"{folder}/physical_package_id"] = core // each
    write(root, files)


def test_two_sockets_with_hyper_threads(tmp_path):
    two_sockets(tmp_path)
    write(tmp_path, {"sys/kernel/mm/transparent_hugepage/enabled": "always [madvise] never"})
    machine = read_machine(tmp_path, range(16))
    assert machine == server(huge_pages="madvise")
    assert machine.threads == 8
    assert [core.cpus for core in machine.nodes[1]] == [(4, 12), (5, 13), (6, 14), (7, 15)]


def test_a_restricted_mask_counts_each_core_once(tmp_path):
    two_sockets(tmp_path)
    machine = read_machine(tmp_path, {1, 9, 10, 7})
    assert [(core.node, core.cpus) for core in machine.cores] == [
        (0, (1, 9)),
        (0, (10,)),
        (1, (7,)),
    ]
    assert (machine.threads, machine.online_cpus) == (3, 16)


def test_a_quota_of_two_and_a_half_on_64_cores_gives_two_threads(tmp_path):
    two_sockets(tmp_path, each=32)
    limit = {"sys/fs/cgroup/cpu.max": "250000 100000"}
    write(tmp_path, {"proc/self/cgroup": "0::/", "proc/self/mountinfo": V2, **limit})
    machine = read_machine(tmp_path, range(128))
    assert (len(machine.cores), machine.quota, machine.threads) == (64, 2.5, 2)


def v1_limit(folder, quota):
    folder = f"cpu,cpuacct/{folder}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "mounts", "limits", "quota", "threads"),
    [
        ("0::/a", V2, {"a/cpu.max": "max 100000"}, None, 8),
        ("0::/a", V2, {"a/cpu.max": "25000 50000"}, 0.5, 1),
        ("0::/a", V2, {"a/cpu.max": "2000000 100000"}, 20, 8),
        ("0::/a/b:c", V2, {"a/cpu.max": "3 1", "a/b:c/cpu.max": "6 1", "z/cpu.max": "1 1"}, 3, 3),
        ("0::/../other", V2, {"cpu.max": "4 1"}, 4, 4),
        ("4:cpu,cpuacct:/a\n3:cpuset:/z", V1.format(top="/"), v1_limit("a", 350000), 3.5, 3),
        ("4:cpu,cpuacct:/a", V1.format(top="/"), v1_limit("a", -1), None, 8),
        ("4:cpu,cpuacct:/docker/1", V1.format(top="/docker/1"), v1_limit(".", 150000), 1.5, 1),
        ("4:cpu,cpuacct:/a b/c", V1.format(top=r"/a\040b"), v1_limit("c", 200000), 2, 2),
        ("4:cpu,cpuacct:/a\n0::/a", f"{V2}\n{V1.format(top='/')}", v1_limit("a", 500000), 5, 5),
    ],
)
def test_quotas(tmp_path, groups, mounts, limits, quota, threads):
    two_sockets(tmp_path)
    write(tmp_path, {"proc/self/cgroup": groups, "proc/self/mountinfo": f"{CPUSET}\n{mounts}"})
    write(tmp_path / "sys/fs/cgroup", limits)
    machine = read_machine(tmp_path, range(16))
    assert (machine.quota, machine.threads) == (quota, threads)


def test_without_sys_each_cpu_is_a_core(tmp_path):
    machine = read_machine(tmp_path, {2, 5})
    assert (machine.cpus, machine.threads, machine.quota) == ((2, 5), 2, None)


def test_this_machine_agrees_with_psutil():
    machine = read_machine()
    assert set(machine.cpus) == os.sched_getaffinity(0)
    assert machine.online_cpus == psutil.cpu_count()
    if len(machine.cpus) == machine.online_cpus:
        assert len(machine.cores) == psutil.cpu_count(logical=False)


@given(st.sets(st.integers(0, 40)))
def test_cpu_lists_round_trip(cpus):
    assert parse_cpus(format_cpus(cpus)) == cpus


def test_cpu_lists_use_ranges():
    assert format_cpus({8, 0, 1, 2, 10, 11}) == "0-2,8,10-11"
