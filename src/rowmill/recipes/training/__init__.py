"""One trainer, the search that calls it, and the run that saves the search's model."""
