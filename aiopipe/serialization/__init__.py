"""Pipelines as graphs and as pickles."""
