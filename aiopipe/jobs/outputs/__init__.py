"""The output of each file format."""
