"""The embedding modules."""
