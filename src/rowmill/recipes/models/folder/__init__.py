"""A model on disk: what describes it, and how a new version takes the place of the old."""
