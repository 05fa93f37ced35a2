"""Jobs: running a pipeline into a sink, with the records and the position committed together.

The `write_*` methods import the job and its sinks on first use, which keeps `import aiopipe` quick.
"""
