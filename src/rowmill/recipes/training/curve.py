"""The learning-curve picture."""

from pathlib import Path

from rowmill.recipes.training.fitting import Progress


def draw(progress: Progress, path: Path) -> None:
    # A bare figure, unlike pyplot, needs no display and changes no global state.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    assert progress.best is not None
    figure = Figure(figsize=(9, 3.6))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.95, wspace=0.25)
    loss, quality = figure.subplots(1, 2, sharex=True)
    points = [(epoch, total / rows) for epoch, total, rows in progress.curve]
    loss.plot(*zip(*points, strict=True), color="0.6", label="training")
    metric, title = ("auc", "AUC") if "auc" in progress.best else ("accuracy", "accuracy")
    for axes, name, label in ((loss, "logloss", "log loss"), (quality, metric, title)):
        points = [(record["epoch"], record[name]) for record in progress.history]
        axes.plot(*zip(*points, strict=True), marker="o", label="validation")
        axes.axvline(progress.best["epoch"], color="C1", linestyle=":", label="kept")
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss.legend(loc="upper right")
    figure.savefig(path, dpi=110)
