"""Running partitions of a pipeline elsewhere: `parallel`, and what it shares with Dask."""
