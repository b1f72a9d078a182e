"""One file a suite. Its `run()` yields flat records, which are printed and saved."""
