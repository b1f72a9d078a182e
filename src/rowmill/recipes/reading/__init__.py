"""Data files, as people save them, to chunks of clean text cells that know their line."""
