"""Each optimizer's accuracy on three real data sets, with `rowmill train`'s other defaults.

ROWMILL_DATA names the folder of the data sets. `python -m benchmarks.suites.accuracy NAME LR...`
tries other learning rates for one optimizer. Each default had the lowest validation loss of two to
four rates, a factor of about 3 apart, so a wider search may find better ones.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from rowmill import recipes
from rowmill.recipes.settings import OPTIMIZERS

DATA = Path(os.environ.get("ROWMILL_DATA", Path(__file__).parents[3] / "shared" / "data"))
ADULT = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,"
    "sex,capital_gain,capital_loss,hours_per_week,native_country,income"
)


def tasks():
    ratings = pl.read_csv(DATA / "movietweetings/ratings.csv.gz", infer_schema=False)
    held = np.random.default_rng(0).permutation(len(ratings)) < len(ratings) // 10
    return {
        "banking77": {
            "data": DATA / "banking77/train.csv",
            "test": DATA / "banking77/test.csv",
            "label": "category",
            "vectors": DATA / "glove/glove.6B.50d.top50k.txt.gz",
        },
        "movietweetings": {
            "data": ratings.filter(~held),
            "test": ratings.filter(held),
            "label": "liked",
        },
        "adult": {
            "data": DATA / "adult/adult.train.gz",
            "test": DATA / "adult/adult.test.gz",
            "label": "income",
            "columns": ADULT,
        },
    }


def measure(optimizer, lr):
    """Scores on the test rows, and the summed validation loss by which a rate is chosen."""
    record, losses = {"optimizer": optimizer, "lr": lr}, 0.0
    for name, task in tasks().items():
        with tempfile.TemporaryDirectory() as folder:
            result = recipes.train(**task, optimizer=optimizer, lr=lr, out=folder)
        record[name] = result.get("auc", result.get("accuracy"))
        losses += result["validation"]["logloss"]
    return record | {"validation_loss": losses}


def run():
    if not DATA.is_dir():
        print("skipped: the real data sets are absent; ROWMILL_DATA names their folder")
        return
    for optimizer, (_, lr) in OPTIMIZERS.items():
        yield measure(optimizer, lr)


if __name__ == "__main__":
    for rate in sys.argv[2:]:
        print(measure(sys.argv[1], float(rate)), flush=True)
