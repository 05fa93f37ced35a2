"""Running a pipeline: the iterator that users hold, and what is built on it."""
