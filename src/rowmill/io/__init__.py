"""Vector files and checkpoints."""
