"""Optimizers for tables and dense layers alike."""
