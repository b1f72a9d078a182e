"""`rowmill export`: a model, or its vectors, for programs without rowmill."""
