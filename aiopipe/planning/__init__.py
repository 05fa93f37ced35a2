"""Validation, partitioning and resharding of plans."""
