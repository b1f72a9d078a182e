"""What the tasks share that predict a label for each row: their data, batches and scoring."""
