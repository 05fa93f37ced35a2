"""The entry points of the `write*` methods, which assemble a job from their options."""

from collections.abc import Mapping
from typing import Any

from aiopipe.core.plan import Plan
from aiopipe.jobs.job import AtomicJob, CheckpointedJob, run_job
from aiopipe.jobs.options import FileWriteOptions, JobConfig, WriteOptions, parse_options
from aiopipe.jobs.output import Output
from aiopipe.jobs.outputs.file import FileOutput
from aiopipe.jobs.outputs.jsonl import JsonlOutput
from aiopipe.jobs.outputs.parquet import ParquetOutput
from aiopipe.jobs.parts.parquet import ParquetPartsOutput
from aiopipe.jobs.parts.stream import StreamPartsOutput
from aiopipe.jobs.sink import Sink


async def write_sink(plan: Plan, sink: Sink[Any], options: Mapping[str, Any]) -> int:
    """Run `plan` into `sink`, and return its record count."""
    if not isinstance(sink, Sink):
        raise TypeError(f"write: sink must be an instance of ap.Sink, got {sink!r:.100}")
    config = parse_options(sink.method, options, WriteOptions)
    sink.has_dead_letters = config.errors is not None
    return await run_job(CheckpointedJob(plan, sink, _create_dead_letter_output(config), config))


async def write_files(
    plan: Plan, file_format: FileOutput | ParquetOutput, options: Mapping[str, Any]
) -> int:
    """Run `plan` into files of `file_format`, and return its record count."""
    config = parse_options(file_format.method, options, FileWriteOptions)
    output = _select_layout(file_format, config)
    dead_letter_output = _create_dead_letter_output(config)
    if config.checkpoint is None:
        if config.on_commit:
            raise ValueError(f"{output.method}: on_commit requires checkpoint, got checkpoint=None")
        return await run_job(AtomicJob(plan, output, dead_letter_output, config))
    output.set_checkpoint(config.checkpoint, config.storage_options)
    return await run_job(CheckpointedJob(plan, output, dead_letter_output, config))


def _create_dead_letter_output(config: JobConfig) -> Output | None:
    if config.errors is None:
        return None
    file_format = JsonlOutput(config.errors.path, method="DeadLetter")
    return _select_layout(file_format, JobConfig(storage_options=config.storage_options))


def _select_layout(file_format: FileOutput | ParquetOutput, config: JobConfig) -> Output:
    if not (file_format.url or config.max_file_bytes or config.partition_by):
        return file_format
    if isinstance(file_format, ParquetOutput):
        return ParquetPartsOutput(file_format, config)
    return StreamPartsOutput(file_format, config)
