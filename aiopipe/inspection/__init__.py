"""Seeing inside a pipeline, a running iterator and a checkpoint."""
