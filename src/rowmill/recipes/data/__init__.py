"""Files, values and features: from what a user has to numbers and table rows."""
