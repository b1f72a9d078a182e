"""The machine: topology, quotas and launch settings. Loads no torch."""
