"""Storage: finding, opening and decompressing files. It is independent of file formats."""
