"""The picture of the learning curve."""

import io

from rowmill.recipes.models.folder.record import Progress
from rowmill.recipes.settings import metric_titles
from rowmill.recipes.tasks.base import LearningTask


def draw(progress: Progress, task: LearningTask) -> bytes:
    """Return a PNG of the training and validation loss, and beside it the task's next metric."""
    from matplotlib.figure import Figure

    epochs = [epoch for epoch, _, _ in progress.curve]
    losses = [task.training_metric(total / rows) for _, total, rows in progress.curve]
    loss_name = losses[0][0]
    titles = metric_titles(dict(losses) | progress.history[0])
    figure = Figure(figsize=(10, 4))
    names = list(dict.fromkeys([loss_name, *titles]))[:2]
    margins = {"left": 0.08, "right": 0.98, "bottom": 0.13}
    (panels,) = figure.subplots(1, len(names), squeeze=False, gridspec_kw=margins)
    panels[0].plot(epochs, [loss for _, loss in losses], color="grey", label="training")
    for axes, name in zip(panels, names, strict=True):
        checks = [check for check in progress.history if check.get(name) is not None]
        if checks:
            values = [check[name] for check in checks]
            axes.plot([check["epoch"] for check in checks], values, "o-", label="validation")
        axes.axvline(progress.best_at, color="C1", label="kept")
        axes.set(title=titles[name], xlabel="epoch", xlim=(0, None))
        axes.locator_params(nbins=5)
    panels[0].legend(loc="upper right")
    figure.savefig(stored := io.BytesIO(), format="png", pil_kwargs={"compress_level": 1})
    return stored.getvalue()
