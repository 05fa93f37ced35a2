"""The table that stores the checkpoint of each SQL job. Everything here blocks."""

import os

import sqlalchemy as sa

from aiopipe.errors import CheckpointError
from aiopipe.jobs.sql.database import Database

CHECKPOINT_TABLE_NAME = "aiopipe_checkpoints"
MAX_JOB_NAME_LENGTH = 255


def read_checkpoint(url: str, job_name: str, schema: str | None) -> bytes:
    """Return a job's checkpoint without taking the job over."""
    database = Database(url)
    try:
        with database.translate_errors(ConnectionError, "read the checkpoints of"):
            data = CheckpointRow(job_name, schema).read(database.engine)
    finally:
        database.engine.dispose()
    if data is None:
        raise CheckpointError(f"{CHECKPOINT_TABLE_NAME} has no job_name={job_name!r}")
    return data


class CheckpointRow:
    """One job's row. Each write is conditional on the revision that this object last saw."""

    def __init__(self, job_name: str, schema: str | None) -> None:
        self.table = sa.Table(
            CHECKPOINT_TABLE_NAME,
            sa.MetaData(schema=schema),
            sa.Column("job_name", sa.String(MAX_JOB_NAME_LENGTH), primary_key=True),
            sa.Column("revision", sa.String(32), nullable=False),
            sa.Column(
                "checkpoint",
                sa.LargeBinary(2**32 - 1).with_variant(sa.LargeBinary(), "postgresql", "sqlite"),
                nullable=False,
            ),
        )
        self._job_name = job_name
        self._revision: str | None = None

    def create_table(self, engine: sa.Engine) -> None:
        try:
            self.table.create(engine, checkfirst=True)
        except sa.exc.DBAPIError:
            # Another job may have created it in the meantime.
            if not sa.inspect(engine).has_table(self.table.name, self.table.schema):
                raise

    def read(self, engine: sa.Engine) -> bytes | None:
        with engine.connect() as connection:
            query = self.table.select().where(self.table.c.job_name == self._job_name)
            row = connection.execute(query).first()
        self._revision = row.revision if row else None
        return bytes(row.checkpoint) if row else None

    def write(self, connection: sa.Connection, checkpoint: bytes) -> None:
        """Replace the checkpoint in the current transaction, unless another run has done so."""
        columns = self.table.c
        values = {"revision": os.urandom(16).hex(), "checkpoint": checkpoint}
        if self._revision is None:
            try:
                connection.execute(self.table.insert().values(job_name=self._job_name, **values))
            except sa.exc.IntegrityError:
                raise self._create_fenced_error() from None
        else:
            update = self.table.update().where(
                columns.job_name == self._job_name, columns.revision == self._revision
            )
            if not connection.execute(update.values(values)).rowcount:
                raise self._create_fenced_error()
        # If the transaction fails, every later write is rejected, which is safe in either outcome.
        self._revision = str(values["revision"])

    def _create_fenced_error(self) -> CheckpointError:
        return CheckpointError(
            f"write_sql: another run has taken over job_name={self._job_name!r}, so this one "
            "stopped; give each concurrent job its own job_name"
        )
