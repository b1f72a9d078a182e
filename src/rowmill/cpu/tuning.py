"""Find the launch settings that beat the defaults by more than the noise."""

import math
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from rowmill.cpu import openmp
from rowmill.cpu.libraries import Libraries, preloaded_by_user
from rowmill.cpu.plan import make_plan
from rowmill.cpu.settings import Allocator, OpenMP, Settings
from rowmill.cpu.topology import Machine

MIN_REPEATS = 3  # With fewer, even a clean sweep happens by chance more often than _CHANCE.
_CHANCE = 0.05
_MIN_GAIN = 0.02


class RunFailed(ValueError):
    """The command gave no figure under some settings."""


@dataclass
class Trial:
    """These are settings and their figures.

    `change` is the median's against the defaults', as a fraction.
    """

    settings: Settings
    figures: list[float] = field(default_factory=list)
    change: float | None = None
    verdict: str = "within noise"
    error: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.figures)


def candidates(
    machine: Machine, libraries: Libraries, environ: Mapping[str, str]
) -> Iterator[Settings]:
    """Yield each single change to the defaults that the user's variables leave open."""
    default = make_plan(machine, libraries, environ, Settings()).instances[0]
    runtime = libraries.runtime
    if not openmp.set_by_user("threads", runtime, environ):
        counts = {1, default.threads // 4, default.threads // 2}
        counts.add(min(default.threads, *map(len, machine.nodes.values())))
        counts.add(min(len(machine.cpus), math.ceil(machine.quota or len(machine.cpus))))
        yield from (Settings(threads=count) for count in sorted(counts - {0, default.threads}))
    if default.threads > 1:
        if machine.linux and not openmp.set_by_user("pin", runtime, environ):
            yield Settings(pin=not default.pinned)
        if not openmp.set_by_user("wait", runtime, environ):
            yield from (Settings(wait="spin"), Settings(wait="sleep"))
    for setting, names in (("openmp", get_args(OpenMP)), ("allocator", get_args(Allocator))):
        if not preloaded_by_user(setting, environ):
            for name in names:
                if name in libraries.installed and name != runtime.kind:
                    yield Settings(**{setting: name})


def chance_of_lead(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Return how often figures from one distribution would put `ours` this far below `theirs`.

    This is the exact one-sided Mann-Whitney test, with ties counted against `ours`. It uses ranks,
    so one run that was disturbed neither makes nor hides a difference.
    """
    losses = sum(a >= b for a in ours for b in theirs)
    # orders[k] counts the orders with k losses: the coefficients of a Gaussian binomial.
    orders = [1] + [0] * losses
    for i in range(1, len(ours) + 1):
        for k in range(losses, len(theirs) + i - 1, -1):
            orders[k] -= orders[k - len(theirs) - i]
        for k in range(i, losses + 1):
            orders[k] += orders[k - i]
    return sum(orders) / math.comb(len(ours) + len(theirs), len(ours))


@dataclass(frozen=True)
class Tuner:
    """`measure` runs the command once and returns its figure, or raises RunFailed."""

    measure: Callable[[Settings], float]
    repeats: int = 5
    maximize: bool = False
    announce: Callable[[str], None] = lambda message: None

    def tune(self, changes: Sequence[Settings]) -> tuple[list[Trial], Settings]:
        """Return all trials, the defaults first, and the settings to keep.

        The best of many looks good by luck alone, so each leader has to win again in fresh runs,
        where the leaders' combination takes part too.
        """
        if self.repeats < MIN_REPEATS:
            raise ValueError(f"telling a gain from noise takes at least {MIN_REPEATS} repeats")
        self.announce("warming up")
        self.measure(Settings())
        trials = self._series(changes, "trying")
        leaders = [trial.settings for trial in self._winners(trials)]
        if not leaders:
            return trials, Settings()
        combined = Settings()
        for settings in leaders:
            combined = combined.over(settings)
        finals = self._series(list(dict.fromkeys([*leaders, combined])), "confirming")
        winners = self._winners(finals)
        latest = {trial.settings: trial for trial in (*trials, *finals)}
        return list(latest.values()), winners[0].settings if winners else Settings()

    def _series(self, changes: Sequence[Settings], stage: str) -> list[Trial]:
        """Return rounds in shuffled order, so that drift in the machine's speed meets all alike."""
        baseline = Trial(Settings(), verdict="baseline")
        trials = [baseline, *map(Trial, changes)]
        shuffler = random.Random(0)
        for number in range(1, self.repeats + 1):
            alive = [trial for trial in trials if trial.error is None]
            self.announce(f"{stage} {len(alive)} settings, round {number} of {self.repeats}")
            for trial in shuffler.sample(alive, len(alive)):
                try:
                    trial.figures.append(self.measure(trial.settings))
                except RunFailed as error:
                    if trial is baseline:
                        raise
                    trial.verdict, trial.error, trial.figures = "failed", str(error), []
        for trial in trials[1:]:
            if trial.error is None:
                self._judge(trial, baseline)
        return trials

    def _judge(self, trial: Trial, baseline: Trial) -> None:
        gap = trial.median - baseline.median
        trial.change = gap / abs(baseline.median) if baseline.median else None
        low, high = (trial, baseline) if gap < 0 else (baseline, trial)
        if (
            abs(gap) > _MIN_GAIN * abs(baseline.median)
            and chance_of_lead(low.figures, high.figures) <= _CHANCE
        ):
            trial.verdict = "better" if (gap > 0) == self.maximize else "worse"

    def _winners(self, trials: list[Trial]) -> list[Trial]:
        better = (trial for trial in trials if trial.verdict == "better")
        return sorted(better, key=lambda trial: trial.median, reverse=self.maximize)
