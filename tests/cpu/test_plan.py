import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.cpu import plan as planning
from rowmill.cpu.findings import check_variables
from rowmill.cpu.libraries import Libraries, Runtime
from rowmill.cpu.plan import make_plan
from rowmill.cpu.settings import Settings, read_profile, write_profile
from tests.cpu.machines import GNU, LLVM, linux_only, server

PROFILE = Path(__file__).with_name("profile-v1.json")
PLACES = "{0,1,2,3,4,5},{1,4},{2,5}"


def plan_for(machine=None, libraries=GNU, env=None, profile=None, **options):
    return make_plan(machine or server([3]), libraries, env or {}, Settings(**options), profile)


def environment(env=None, **options):
    full = plan_for(env=env, **options).instances[0].environment(env or {})
    return {k: v for k, v in full.items() if not k.startswith(("ROWMILL_", "MKL_DYNAMIC"))}


def test_each_runtime_gets_its_own_variables():
    assert environment(wait="sleep") == {
        "OMP_NUM_THREADS": "3",
        "OMP_PROC_BIND": "close",
        "OMP_PLACES": PLACES,
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    kmp = {
        "OMP_NUM_THREADS": "3",
        "KMP_AFFINITY": f"granularity=fine,proclist=[{PLACES}],explicit",
        "KMP_BLOCKTIME": "0",
    }
    assert environment(libraries=LLVM, wait="sleep") == kmp
    assert environment(libraries=LLVM, wait="sleep", openmp="llvm") == kmp
    assert environment(openmp="intel", wait="sleep") == {**kmp, "LD_PRELOAD": "/lib/libiomp5.so"}


def test_under_a_quota_threads_are_few_and_free_to_move():
    machine = server([32, 32], quota=2.5)
    assert environment(machine=machine) == {"OMP_NUM_THREADS": "2"}
    assert plan_for(machine).instances[0].cpus == tuple(range(128))
    assert plan_for(machine, pin=True).instances[0].cpus == (0, 1, 64, 65)
    assert "3 threads will compete for 2.5 CPUs" in plan_for(machine, instances=3).notes[0]


def test_more_threads_than_cpus_do_not_spin():
    assert environment(threads=7) == {"OMP_NUM_THREADS": "7", "OMP_WAIT_POLICY": "PASSIVE"}


def test_instances_on_two_sockets():
    cpus = [instance.cpus for instance in plan_for(server(), instances=3).instances]
    assert cpus == [(0, 1, 8, 9), (2, 3, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)]
    assert "2 cores stay idle" in plan_for(server([2, 2, 2]), instances=2).notes[0]
    with pytest.raises(ValueError, match="9 instances need a core each"):
        plan_for(server(), instances=9)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4), st.none() | st.floats(0.1, 40), st.data()
)
def test_instances_are_disjoint_whole_cores_within_a_node_and_the_quota(sizes, quota, data):
    machine = server(sizes, quota)
    count = data.draw(st.integers(1, sum(sizes)))
    plan = plan_for(machine, instances=count)
    cpus = [cpu for instance in plan.instances for cpu in instance.cpus]
    assert len(plan.instances) == count
    assert len(cpus) == len(set(cpus))
    idle = sorted(cpus) != list(machine.cpus)
    assert idle == any("stay idle" in note for note in plan.notes)
    assert not idle or count < len(sizes) or len(set(sizes)) > 1
    assert sum(i.threads for i in plan.instances) <= max(count, quota or sum(sizes))
    for instance in plan.instances:
        cores = [core for core in machine.cores if core.cpus[0] in instance.cpus]
        assert 1 <= instance.threads <= len(cores) == len(instance.cpus) / 2
        assert count == 1 or len({core.node for core in cores}) == 1
        own = replace(machine, cores=tuple(cores))
        assert not check_variables(own, plan.runtime, instance.environment({}))


@pytest.mark.parametrize(
    "env",
    [
        {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "ACTIVE"},
        {"OMP_NUM_THREADS": "3,2", "OMP_PROC_BIND": "false", "GOMP_SPINCOUNT": "5"},
        {"OMP_NUM_THREADS": "3", "GOMP_CPU_AFFINITY": "0-2", "OMP_WAIT_POLICY": "ACTIVE"},
    ],
)
def test_the_users_variables_win_over_defaults_and_profile(env):
    assert environment(env) == env
    assert environment(env, profile=Settings(threads=1, wait="sleep")) == env
    assert "wins over the profile" in plan_for(env=env, profile=Settings(threads=1)).notes[0]


def test_options_replace_variables_and_say_so():
    env = {"MKL_NUM_THREADS": "3", "GOMP_SPINCOUNT": "9", "OMP_PLACES": "cores"}
    options = {"threads": 2, "wait": "sleep", "pin": False, "profile": Settings(threads=1)}
    assert environment(env, **options) == {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    assert "--threads 2 replaces your MKL_NUM_THREADS=3" in plan_for(env=env, **options).notes


def test_the_users_preloads_win_over_the_profile():
    env = {"LD_PRELOAD": "/lib/libomp.so:libtcmalloc.so.4"}
    profile = Settings(openmp="intel", allocator="jemalloc")
    assert environment(env, libraries=LLVM, profile=profile)["LD_PRELOAD"] == env["LD_PRELOAD"]


@pytest.mark.parametrize(
    "env", [{"GOMP_CPU_AFFINITY": "0-2"}, {"KMP_AFFINITY": "norespect,compact"}]
)
def test_pinning_that_would_stack_instances_on_one_core_is_refused(env):
    with pytest.raises(ValueError, match="same CPUs; unset it, or pass --pin"):
        plan_for(libraries=LLVM, env=env, instances=2)
    assert plan_for(libraries=LLVM, env=env, instances=2, pin=True).instances[1].cpus == (
        1,
        2,
        4,
        5,
    )


def test_variables_that_the_runtime_ignores_decide_nothing():
    assert environment({"KMP_AFFINITY": "compact"})["OMP_PLACES"] == PLACES


def test_binding_without_places_gets_places_that_leave_the_main_thread_free():
    assert environment({"OMP_PROC_BIND": "spread"}) == {
        "OMP_PROC_BIND": "spread",
        "OMP_PLACES": PLACES,
        "OMP_NUM_THREADS": "3",
    }


def test_preloads_join_the_users():
    env = environment({"LD_PRELOAD": "/a.so /b.so"}, allocator="jemalloc")
    assert env["LD_PRELOAD"] == "/lib/libjemalloc.so.2:/a.so:/b.so"
    spaced = Libraries(Runtime(), {"intel": "/my env/lib/libiomp5.so"})
    env = environment(libraries=spaced, openmp="intel")
    assert (env["LD_PRELOAD"], env["LD_LIBRARY_PATH"]) == ("libiomp5.so", "/my env/lib")
    with pytest.raises(ValueError, match=r"not found; install libtcmalloc"):
        plan_for(allocator="tcmalloc")


@linux_only
def test_own_commands_fit_the_quota_and_keep_their_cores(monkeypatch):
    monkeypatch.setattr(planning, "read_machine", lambda: server([3], quota=2.5))
    monkeypatch.setattr(os, "environ", {"OMP_PROC_BIND": "close"})
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    planning.fit_own_threads()
    assert os.environ == {"OMP_PROC_BIND": "close", "OMP_PLACES": PLACES, "OMP_NUM_THREADS": "2"}


def test_version_1_profiles_are_read_and_written(tmp_path):
    settings = Settings(4, 2, False, "sleep", "intel", "jemalloc")
    assert read_profile(PROFILE, server()) == (settings, True)
    assert read_profile(PROFILE, server(quota=2)) == (settings, False)
    write_profile(tmp_path / "p.json", settings, server())
    assert json.loads((tmp_path / "p.json").read_text()) == json.loads(PROFILE.read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a profile"),
        ({"version": 2}, "version 2"),
        ({"settings": []}, "no settings"),
        ({"settings": {"LD_PRELOAD": "x"}}, "unknown settings: LD_PRELOAD"),
        ({"settings": {"threads": "2"}}, "threads must be a whole number"),
        ({"settings": {"pin": 1}}, "pin must be true or false"),
        ({"settings": {"allocator": "/x.so"}}, "allocator must be default or"),
    ],
)
def test_bad_profiles_are_refused(tmp_path, change, message):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(PROFILE.read_text()) | change))
    with pytest.raises(ValueError, match=rf"p\.json.*{message}"):
        read_profile(tmp_path / "p.json", server())
