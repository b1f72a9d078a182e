"""Files of pretrained vectors: one token and one row of numbers each."""

from rowmill.io.vectors.read import read_vectors
from rowmill.io.vectors.write import write_vectors

__all__ = ["read_vectors", "write_vectors"]
