"""From data to a saved model: survey the rows, spool them, and fit."""
