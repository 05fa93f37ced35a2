"""Fingerprints of functions and data by value, which detect a stale cache."""
