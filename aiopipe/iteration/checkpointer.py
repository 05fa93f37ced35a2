"""Conversion between a checkpoint and the stage tree of an iterator."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.plan import Plan, SharedSource, describe_plan, walk_plan
from aiopipe.core.runtime import PollContext, Runtime
from aiopipe.core.source_state import CLOSED_SOURCE_FIELD, SourceState
from aiopipe.core.stage import Stage, create_stage
from aiopipe.core.stage_config import StageConfig
from aiopipe.errors import CheckpointError
from aiopipe.sources.data_checksum import DataChecksums

if TYPE_CHECKING:
    from aiopipe.files.discovery import FilePlan
    from aiopipe.planning.changes import AdaptedCheckpoint

ROOT_PREFIX = "Iterator"
INTERRUPTED_MESSAGE = (
    "the iterator was interrupted in the middle of a step, so an element may have been lost"
)

type Verifier = Callable[[], None]
"""A blocking check of restored state against external data."""


class OpenPipeline(NamedTuple):
    root: Stage
    user_state: dict[Any, Any] | None
    """The saved `user_state`, or `None` without a checkpoint."""
    verifiers: list[Verifier]


class Checkpointer:
    """Builds the stages of `plan`, optionally from a checkpoint, and saves the latest ones built.

    `is_repeated` means that the caller loops over epochs, so that sources must yield copies.
    """

    _root: Stage
    _config: StageConfig
    _data_checksums: DataChecksums

    def __init__(self, plan: Plan, *, is_repeated: bool) -> None:
        self._plan = plan
        self._is_repeated = is_repeated
        self._descriptions: dict[Plan, blob.PipelineDescription] = {}

    def load_checkpoint(self, checkpoint: bytes, *, allow_changes: bool) -> AdaptedCheckpoint:
        """Decode `checkpoint` for this pipeline. With `allow_changes` it may read input files."""
        # Only a restore needs the modules for changed pipelines, so they are loaded on demand.
        from aiopipe.planning.changes import AdaptedCheckpoint, adapt_checkpoint

        contents = blob.unpack(checkpoint)
        if not allow_changes and blob.pipelines_match(
            contents.pipeline, self._describe_pipeline(self._plan)
        ):
            return AdaptedCheckpoint(self._plan, contents.state, False, {})
        return adapt_checkpoint(contents, self._plan, ROOT_PREFIX, allow_changes=allow_changes)

    def open_pipeline(
        self, runtime: Runtime, checkpoint: AdaptedCheckpoint | None, epoch: int | None
    ) -> OpenPipeline:
        """Build the stages. If `checkpoint` is rejected, this object is unchanged."""
        plan = self._plan if checkpoint is None else checkpoint.plan
        data_checksums = DataChecksums(plan, ROOT_PREFIX)
        context = PollContext(runtime)
        if checkpoint is None:
            seed = int.from_bytes(os.urandom(8)) | 1 << 63
            config = StageConfig(
                context, ROOT_PREFIX, epoch or 0, (seed,), is_repeated=self._is_repeated
            )
            pipeline = OpenPipeline(create_stage(plan, config), None, [])
        else:
            from aiopipe.planning.state_renaming import read_original_prefixes

            reader = StateReader(checkpoint.state)
            runtime.original_prefixes = read_original_prefixes(checkpoint.state, ROOT_PREFIX)
            data_checksums.verify(reader)
            config = self._read_config(reader, context, epoch)
            pipeline = self._restore_pipeline(plan, reader, config)
        self._root = pipeline.root
        self._config = config
        self._data_checksums = data_checksums
        return pipeline

    def save_checkpoint(self, user_state: dict[Any, Any], writer: StateWriter) -> bytes:
        """Write all state to `writer`, and pack it. No stage may be in the middle of a step."""
        if not isinstance(user_state, dict):
            raise CheckpointError(f"user_state must be a dict, got {user_state!r:.100}")
        config = self._config
        runtime = config.context.runtime
        with runtime.pause_threads():
            if runtime.interrupted:
                raise CheckpointError(
                    f"cannot save: {INTERRUPTED_MESSAGE}; use an earlier checkpoint"
                )
            writer.write(ROOT_PREFIX, "epoch", config.epoch)
            if config.is_repeated and not config.epoch:
                writer.write(ROOT_PREFIX, "repeated", True)
            writer.write(ROOT_PREFIX, "entropy", config.base_seed[0])
            writer.write(ROOT_PREFIX, "user_state", dict(user_state))
            if runtime.original_prefixes:
                from aiopipe.planning.state_renaming import ORIGINAL_PREFIXES_FIELD

                writer.write(ROOT_PREFIX, ORIGINAL_PREFIXES_FIELD, runtime.original_prefixes)
            self._root.save(writer)
            stages = list(self._root.walk())
            self._save_plan_state(writer, runtime, {stage.plan for stage in stages})
            self._data_checksums.save(writer, runtime)
            buffer_lengths = {
                stage.prefix: length
                for stage in stages
                if not stage.is_substage and (length := len(stage.get_buffered_elements()))
            }
            description = self._describe_pipeline(self._root.plan)
            if runtime.metrics:
                runtime.metrics.last_save_time = time.time()
            return blob.pack(blob.CheckpointContents(description, writer.state, buffer_lengths))

    def _describe_pipeline(self, plan: Plan) -> blob.PipelineDescription:
        if plan not in self._descriptions:
            self._descriptions = {plan: describe_plan(plan, ROOT_PREFIX)}
        return self._descriptions[plan]

    def _read_config(
        self, reader: StateReader, context: PollContext, expected_epoch: int | None
    ) -> StageConfig:
        seed = reader.read(ROOT_PREFIX, "entropy", 0)
        epoch = reader.read(ROOT_PREFIX, "epoch", 0)
        if expected_epoch not in (None, epoch):
            raise CheckpointError(f"the checkpoint is of epoch {epoch}, not {expected_epoch}")
        is_repeated = self._is_repeated or epoch > 0 or f"{ROOT_PREFIX}:repeated" in reader.state
        return StageConfig(context, ROOT_PREFIX, epoch, (seed,), is_repeated=is_repeated)

    def _restore_pipeline(
        self, plan: Plan, reader: StateReader, config: StageConfig
    ) -> OpenPipeline:
        user_state = reader.read(ROOT_PREFIX, "user_state", {})
        try:
            root = create_stage(plan, config, reader)
            verifiers = self._restore_plan_state(plan, reader, config.context.runtime)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"cannot restore the checkpoint: {error!r:.200}") from error
        verifiers += [stage.verify for stage in root.walk() if stage.verify]
        return OpenPipeline(root, user_state, verifiers)

    # State that belongs to a plan, and outlives its stages.

    def _save_plan_state(
        self, writer: StateWriter, runtime: Runtime, running_plans: set[Plan]
    ) -> None:
        for prefix, plan in walk_plan(self._root.plan, ROOT_PREFIX):
            if plan not in running_plans:
                state = plan.save_idle_state() if isinstance(plan, SharedSource) else None
                if state is not None:
                    writer.write(prefix, "idle", state)
                if input_files := runtime.input_files.get(plan):
                    writer.write(prefix, "closed_files", input_files.encode())
            if source_state := runtime.closed_sources.get(prefix):
                writer.write(prefix, CLOSED_SOURCE_FIELD, list(source_state))
            consumed_files = runtime.path_list_checksums.get(plan)
            if consumed_files and not consumed_files.is_empty():
                writer.write(prefix, "consumed_files", consumed_files.encode())

    def _restore_plan_state(
        self, root: Plan, reader: StateReader, runtime: Runtime
    ) -> list[Verifier]:
        verifiers = []
        for prefix, plan in walk_plan(root, ROOT_PREFIX):
            if isinstance(plan, SharedSource) and f"{prefix}:idle" in reader.state:
                plan.restore_idle_state(reader.read(prefix, "idle"))
            if f"{prefix}:{CLOSED_SOURCE_FIELD}" in reader.state:
                fields = reader.read(prefix, CLOSED_SOURCE_FIELD, [])
                runtime.closed_sources[prefix] = SourceState(*fields)
            if f"{prefix}:closed_files" in reader.state:
                encoded = reader.read(prefix, "closed_files")
                file_plan = cast("FilePlan", plan)
                verifiers.append(file_plan.restore_input_files(runtime, prefix, encoded))
            if f"{prefix}:consumed_files" in reader.state:
                # Few pipelines need this module, so `import aiopipe` does not load it.
                from aiopipe.files.integrity.path_lists import restore_path_list

                encoded = reader.read(prefix, "consumed_files")
                verifiers.append(restore_path_list(runtime, plan, prefix, encoded))
        return verifiers
