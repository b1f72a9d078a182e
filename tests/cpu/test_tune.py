import itertools
import json
import random
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from rowmill.cpu.settings import Settings
from rowmill.cpu.topology import read_machine
from rowmill.cpu.tuning import RunFailed, Tuner, candidates, chance_of_lead
from tests.cpu.machines import GNU, linux_only, rowmill, server

CHANGES = list(candidates(server(), GNU, {}))
two_cores = pytest.mark.skipif(read_machine().threads < 2, reason="needs two cores")


def test_candidates_cover_each_setting_that_the_user_left_open():
    assert list(map(str, CHANGES)) == [
        *(f"--threads {count}" for count in (1, 2, 4, 16)),
        *("--no-pin", "--wait spin", "--wait sleep", "--openmp intel", "--allocator jemalloc"),
    ]
    env = {"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "PASSIVE", "OMP_PROC_BIND": "false"}
    assert list(candidates(server(), GNU, env)) == CHANGES[-2:]


@given(st.permutations(range(12)), st.integers(1, 11))
def test_the_rank_test_agrees_with_scipy(values, split):
    ours, theirs = values[:split], values[split:]
    expected = mannwhitneyu(ours, theirs, alternative="less", method="exact").pvalue
    assert chance_of_lead(ours, theirs) == pytest.approx(expected)


@pytest.mark.parametrize("drift", [0, 0.01])
def test_noise_and_drift_are_seldom_called_better(drift):
    def finds_a_winner(seed):
        noise, calls = random.Random(seed), itertools.count()
        tuner = Tuner(lambda _: noise.lognormvariate(0, 0.1) * (1 - drift) ** next(calls))
        return tuner.tune(CHANGES)[1] != Settings()

    assert sum(map(finds_a_winner, range(200))) <= 10


@pytest.mark.parametrize("maximize", [False, True])
def test_real_gains_are_found_and_combined(maximize):
    noise = random.Random(0)

    def measure(settings):
        if settings.openmp:
            raise RunFailed("crashed")
        seconds = noise.gauss(10, 0.01) - 2 * (settings.threads == 4) - (settings.wait == "spin")
        seconds += 3 * (settings.threads == 1) - 0.1 * (settings.pin is False)
        return 1 / seconds if maximize else seconds

    trials, best = Tuner(measure, maximize=maximize).tune(CHANGES)
    verdicts = {str(trial.settings): trial.verdict for trial in trials}
    assert best == Settings(threads=4, wait="spin")
    assert verdicts["--threads 4"] == verdicts["--wait spin"] == "better"
    assert (verdicts["--threads 1"], verdicts["--openmp intel"]) == ("worse", "failed")
    assert verdicts["--no-pin"] == "within noise"  # 1% is too little to act on


def test_a_lucky_first_series_is_not_enough():
    lucky = iter([1.0] * 5)
    tuner = Tuner(lambda settings: next(lucky, 2.0) if settings.threads else 2.0)
    trials, best = tuner.tune([Settings(threads=1)])
    assert (best, trials[1].verdict) == (Settings(), "within noise")


@two_cores
def test_tune_saves_a_profile_that_run_applies(tmp_path):
    profile = tmp_path / "profile.json"
    command = ["--", "sh", "-c", "echo cost 99; echo cost $OMP_NUM_THREADS"]
    options = ["--out", profile, "--repeats", 3, "--metric", r"cost (\d+)"]
    report = json.loads(rowmill("tune", *options, "--json", *command).stdout)
    assert report["best"] == {"threads": 1}
    assert report["results"][0]["runs"] == [read_machine().threads] * 3
    assert rowmill("run", "--profile", profile, *command).stdout == "cost 99\ncost 1\n"
    assert "pass --overwrite" in rowmill("tune", *options, *command).stderr


@two_cores
def test_tune_times_the_command_and_shows_failures(tmp_path):
    script = '[ "$ROWMILL_INSTANCES" = 1 ] || { echo port in use; exit 1; }'
    options = ["--out", tmp_path / "p.json", "--repeats", 3, "--instances", 2]
    done = rowmill("tune", *options, "--", "sh", "-c", script, check=True)
    out, err = done.stdout, done.stderr
    assert "median seconds" in out
    assert ["--instances", "2", "failed"] in map(str.split, out.splitlines())
    assert "--instances 2: the command ended with status 1; its output ended with: port in" in err


@linux_only
def test_an_interrupt_ends_the_tuning_without_a_profile(tmp_path):
    script = "kill -TERM $(cut -d' ' -f4 /proc/$PPID/stat); exec sleep 60"  # the launcher
    assert rowmill("tune", "--", "sh", "-c", script, cwd=tmp_path).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "false"], "ended with status 1; it printed nothing"),
        (["--metric", "(x)", "--", "echo", "x"], "no finite number"),
        (["--metric", "x", "--", "true"], "one group"),
        (["--metric", "(", "--", "true"], "not a regular expression"),
        (["--maximize", "--", "true"], "needs --metric"),
        (["--repeats", 2, "--", "true"], "at least 3 repeats"),
        (["--out", "missing/p.json", "--", "true"], "cannot write"),
    ],
)
def test_mistakes_save_nothing(tmp_path, arguments, message):
    done = rowmill("tune", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr
