"""The maps from raw keys to rows."""
