"""A saved model learns from further rows, and can go back to its version before."""
