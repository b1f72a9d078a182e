"""All that reads what earlier releases stored. It is called only while something is loaded.

The rest of rowmill knows today's formats alone. Release 0.1 is commit 340d5fb, and 0.2 is 8b8802f.
"""
