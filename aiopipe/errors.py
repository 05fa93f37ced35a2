"""The exceptions that aiopipe defines."""


class CheckpointError(Exception):
    """A checkpoint cannot be created, is corrupt, or does not match the pipeline."""


class ExternalStateError(CheckpointError):
    """The pipeline depends on state that a checkpoint cannot store."""


class SpecError(ValueError):
    """The dtype, shape or structure of an element does not match its spec."""


class GraphError(ValueError):
    """A pipeline cannot be serialized to a graph, or deserialized from one."""


class LateError(ValueError):
    """An element reached `time_window` after one of its windows had closed."""


class EndOfStream(Exception):
    """Raise this in the function of `scan(..., preserve_cardinality=False)` to end the stream."""


class StopJob(Exception):
    """Raise this in any function of a job to stop it gracefully, as when a budget is spent.

    The job starts no call, finishes those in flight, commits, and raises this error. A rerun begins
    with the element whose call raised it. It is never retried, ignored or made a dead letter.
    """


class SavedError(Exception):
    """The substitute for a restored error whose class is neither built in nor registered.

    It has the original's class name, message and serializable public attributes, and derives from
    the original's nearest built-in base class.
    """

    lineage: tuple[str, ...] = ()
    """The qualified names of the original's class and of its bases."""

    def __str__(self) -> str:
        return str(self.args[0])

    def __getattr__(self, name: str) -> object:
        raise AttributeError(
            f"this {type(self).__name__} has no attribute {name!r}: it was restored from a "
            "checkpoint, with only the attributes that could be saved; use getattr with a default"
        )
