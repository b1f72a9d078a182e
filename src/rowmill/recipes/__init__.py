"""From a data file to a trained model and predictions."""
