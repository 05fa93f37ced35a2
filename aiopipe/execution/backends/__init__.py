"""Execution backends: threads, executors, processes and Dask workers."""
