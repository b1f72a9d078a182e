"""Each optimizer's accuracy on real data, in a DeepFM with `rowmill train`'s other defaults.

`python -m benchmarks.suites.accuracy NAME LR...` tries other learning rates for one optimizer.
"""

import sys
import tempfile

from benchmarks.real_data import ABSENT, DATA, PROBLEMS
from rowmill import recipes
from rowmill.recipes.settings import OPTIMIZERS


def measure(optimizer, lr=None):
    """Scores on the test rows, and the summed validation loss by which a rate is chosen."""
    record, losses = {"optimizer": optimizer}, 0.0
    for name in ("banking77", "movietweetings", "adult"):
        problem = PROBLEMS[name]()
        options = problem.options | {"optimizer": optimizer, "lr": lr, "search": 1}
        with tempfile.TemporaryDirectory() as folder:
            result = recipes.train(problem.train, test=problem.test, out=folder, **options)
        record[name] = result[problem.metrics[-1]]
        losses += result["validation"]["logloss"]
    return record | {"validation_loss": losses}


def run():
    if not DATA.is_dir():
        print(ABSENT)
        return
    yield from map(measure, OPTIMIZERS)


if __name__ == "__main__":
    for rate in sys.argv[2:]:
        print(rate, measure(sys.argv[1], float(rate)), flush=True)
