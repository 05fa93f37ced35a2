"""Indexed readers: the index of a file, its store, and reads of rows by index."""
