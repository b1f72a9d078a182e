"""The one definition of a value, whichever file, frame or record it comes from.

A function for one value is always the definition. Its counterpart for a column takes a shortcut
for the usual values, and applies the definition to each of the distinct others.
"""
