"""What a model is trained for. A task owns its data, batches, loss, validation and answers."""

# The catalogue: each value of `--task`, and its class in this package. The first is the default.
# The classes are imported on first use, so that `rowmill --help` needs no torch.
TASKS = {
    "classification": "classification.Classification",
    "regression": "regression.Regression",
    "multilabel": "multilabel.Multilabel",
    "retrieval": "retrieval.task.Retrieval",
}
