import pytest
import torch
from torch.utils.data import DataLoader

import rowmill as rm
from tests.nn.twins import BATCHES, assert_same, twins

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Task(lightning.LightningModule):
    def __init__(self, model, kind, **options):
        super().__init__()
        self.model, self.kind, self.options = model, kind, options

    def training_step(self, ids):
        return self.model(ids)

    def validation_step(self, ids):
        self.log("loss", self.model(ids))

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=0.05, **self.options)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(task, folder, epochs, resume=None, **settings):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    loader = DataLoader(BATCHES, batch_size=None)
    trainer.fit(task, loader, loader, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        (rm.optim.SGD, {"weight_decay": 0.5, "decay": "exact"}, {}),
        (rm.optim.SGD, {}, {"precision": "bf16-mixed", "gradient_clip_algorithm": "value"}),
        (rm.optim.SGD, {}, {"detect_anomaly": True}),
        (torch.optim.SGD, {}, {}),
    ],
)
def test_a_trainer_accumulates_clips_validates_and_resumes(tmp_path, kind, options, settings):
    ours, theirs = twins()
    dense = Task(theirs, torch.optim.SGD, weight_decay=options.get("weight_decay", 0))
    expected = fit(dense, tmp_path / "theirs", 2, **settings)
    first = fit(Task(ours, kind, **options), tmp_path, 1, **settings)
    resumed = Task(twins()[0], kind, **options)
    actual = fit(resumed, tmp_path, 2, first.checkpoint_callback.best_model_path, **settings)
    tolerance = 1e-3 if "precision" in settings else 1e-5
    assert_same(resumed.model, theirs, tolerance)
    assert actual.callback_metrics["loss"].isclose(expected.callback_metrics["loss"], 0.01)
