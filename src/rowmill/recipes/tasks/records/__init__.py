"""Scoring records one at a time, with no data frame on the way."""
