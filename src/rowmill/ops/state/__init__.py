"""All that belongs to a table's weight beside its stored values.

`table.TableState` owns it: the exact `decay` that is pending, the `guard` and `tripwire` that
settle it for any reader, and the `admissions` of raw keys. Each change to it is one `commit`.
"""
