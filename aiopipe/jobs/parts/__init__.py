"""Outputs that are a directory of numbered parts: remote ones, and split ones."""
