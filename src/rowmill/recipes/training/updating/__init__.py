"""`rowmill update`: a saved model learns from further rows."""
