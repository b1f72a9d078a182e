"""TorchDynamo, set up to trace one function for a back end of ours, without leaving a mark.

These are the private names of torch's that load its compiler, so unlike `internals` they are
imported only when needed. If one is missing, the import or the tracing fails, and the caller runs
the function as it is written.
"""
