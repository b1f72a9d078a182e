"""Computing a graph's sums over fields from the distinct rows, for batches whose ids repeat."""
