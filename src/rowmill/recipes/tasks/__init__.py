"""What a model predicts. A task reads labels and gives the loss, metrics and predictions."""
