"""Tables sharded by row over torch.distributed."""
