import pytest

from rowmill.cpu.findings import HARM, NO_EFFECT, check_machine, check_variables
from rowmill.cpu.libraries import Runtime
from tests.cpu.machines import server


def check(text, runtime="gnu", quota=None):
    env = dict(word.split("=", 1) for word in text.split())
    return check_variables(server(quota=quota), Runtime(runtime), env)


@pytest.mark.parametrize(
    ("variables", "runtime", "quota", "effect", "fix"),
    [
        ("KMP_BLOCKTIME=0", "gnu", None, NO_EFFECT, "OMP_WAIT_POLICY=PASSIVE"),
        ("KMP_AFFINITY=granularity=fine,compact,1,0", "gnu", None, NO_EFFECT, "rowmill run"),
        ("GOMP_SPINCOUNT=0", "intel", None, NO_EFFECT, "KMP_BLOCKTIME"),
        ("OMP_NUM_THREADS=0", "gnu", None, NO_EFFECT, "whole number"),
        ("OMP_NUM_THREADS=2 MKL_NUM_THREADS=4", "gnu", None, NO_EFFECT, "unset MKL_NUM_THREADS"),
        ("OMP_WAIT_POLICY=sleep", "gnu", None, NO_EFFECT, "PASSIVE"),
        ("OMP_WAIT_POLICY=ACTIVE GOMP_SPINCOUNT=0", "gnu", None, NO_EFFECT, "only one"),
        ("OMP_PLACES=cores OMP_PROC_BIND=false", "gnu", None, NO_EFFECT, "unset"),
        ("LD_PRELOAD=/missing/libiomp5.so", "gnu", None, NO_EFFECT, "path"),
        ("MALLOC_CONF=background_thread:true", "gnu", None, NO_EFFECT, "--allocator jemalloc"),
        ("OMP_NUM_THREADS=16", "gnu", None, HARM, "OMP_NUM_THREADS=8"),
        ("MKL_NUM_THREADS=6", "gnu", 2.5, HARM, "MKL_NUM_THREADS=2"),
        ("OMP_WAIT_POLICY=active", "gnu", 2.5, HARM, "unset"),
        ("OMP_THREAD_LIMIT=2", "gnu", None, HARM, "unset"),
        ("OMP_DYNAMIC=TRUE", "gnu", None, HARM, "unset"),
        ("OMP_PROC_BIND=close", "gnu", None, HARM, "rowmill run"),
        ("OMP_PROC_BIND=close", "intel", None, HARM, "rowmill run"),
        ("OMP_PLACES={0,8},{1,9}", "gnu", None, HARM, "rowmill run"),
        ("OMP_PLACES=cores(4)", "gnu", None, HARM, "rowmill run"),
        ("GOMP_CPU_AFFINITY=0-7", "gnu", None, HARM, "rowmill run"),
    ],
)
def test_each_bad_setting_is_named_with_its_fix(variables, runtime, quota, effect, fix):
    (finding,) = check(variables, runtime, quota)
    assert (finding.setting, finding.effect) == (variables.split()[0], effect)
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("variables", "runtime"),
    [
        ("OMP_NUM_THREADS=6 KMP_BLOCKTIME=0 KMP_AFFINITY=compact", "intel"),
        ("OMP_NUM_THREADS=4,2 MKL_NUM_THREADS=4 OMP_WAIT_POLICY=ACTIVE KMP_BLOCKTIME=", "gnu"),
        ("OMP_PROC_BIND=false", "gnu"),
        ("OMP_PROC_BIND=spread,close OMP_PLACES={0:8},{8:8}", "gnu"),
        ("OMP_PLACES=sockets", "gnu"),
        ("KMP_BLOCKTIME=0", "unknown"),
        ("LD_PRELOAD=libjemalloc.so.2 MALLOC_CONF=x", "gnu"),
    ],
)
def test_sound_settings_pass(variables, runtime):
    assert check(variables, runtime) == []


def test_torchs_default_in_a_container_and_missing_huge_pages():
    threads, pages = check_machine(server(quota=2.5, huge_pages="never"), {}, threads=8)
    assert "quota is 2.5 CPUs. Fix: set OMP_NUM_THREADS=2" in str(threads)
    assert "madvise" in pages.fix
    assert check_machine(server(huge_pages="madvise"), {}, threads=8) == []
