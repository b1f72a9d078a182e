"""Files and frames, as people save them, to chunks of typed columns that know their lines."""
