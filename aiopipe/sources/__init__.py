"""Sources of data in memory and in iterators."""
