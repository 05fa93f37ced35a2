"""The sink of `write_sql`: rows and checkpoint in one transaction."""

import itertools
import operator
import os
import threading
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from aiopipe.core.plan import Plan
from aiopipe.elements.fields import convert_to_dict
from aiopipe.elements.size import allocated_bytes
from aiopipe.errors import CheckpointError
from aiopipe.jobs.sink import DestinationMismatchError, Sink
from aiopipe.jobs.sql import columns as sql_columns
from aiopipe.jobs.sql.checkpoint_table import (
    CHECKPOINT_TABLE_NAME,
    MAX_JOB_NAME_LENGTH,
    CheckpointRow,
)
from aiopipe.jobs.sql.columns import Column
from aiopipe.jobs.sql.database import Database, insert_rows

type Record = tuple[tuple[str, ...], tuple[Any, ...]]
"""The column names and the values of a row."""

_MAX_SIGNATURE_COUNT = 4096
_SIZE_SAMPLE_PERIOD = 32  # Measuring every row would cost as much as inserting it.


class SqlSink(Sink[Any]):
    """`inferred_schema` lists the columns that the job has written, for a rerun to verify."""

    method = "write_sql"

    def __init__(
        self, url: Any, table: Any, job_name: Any, columns: Any, schema: Any, plan: Plan | None
    ) -> None:
        """`plan` yields the rows. It is `None` if `convert` changes them."""
        self._plan = plan
        self._database = Database(url)
        self._dialect = self._database.engine.dialect
        self._table_name = self._check_identifier("write_sql: table", table)
        if table.casefold() == CHECKPOINT_TABLE_NAME:
            raise ValueError(f"write_sql: table must not be {table!r}, which holds checkpoints")
        self._schema = schema and self._check_identifier("write_sql: schema", schema)
        if not isinstance(job_name, str) or not 0 < len(job_name) <= MAX_JOB_NAME_LENGTH:
            raise ValueError(
                f"write_sql: job_name must be text of 1 to {MAX_JOB_NAME_LENGTH} characters, "
                f"got {job_name!r:.100}"
            )
        self._job_name = job_name
        self._checkpoint_row = CheckpointRow(job_name, self._schema)
        self._columns = {} if columns is None else sql_columns.parse_columns(columns)
        for name in self._columns:
            self._check_identifier("write_sql: a name in columns", name)
        self._table: sa.Table | None = None
        self._is_inferring = columns is None
        self._columns_lock = threading.Lock()  # The first commit ends the inference.
        self._names_by_signature: dict[tuple[Any, ...], tuple[str, ...]] = {}
        """The keys and value classes of the rows that need no check or conversion."""
        self._previous_names: tuple[str, ...] = ()
        self._previous_keys: list[str] = []
        self._previous_classes: list[type] | None = None
        self._row_bytes = 0
        self._rows_until_sample = 0

    def _check_identifier(self, parameter: str, name: Any) -> str:
        limit = self._dialect.max_identifier_length  # PostgreSQL would truncate a longer name.
        if not isinstance(name, str) or not 0 < len(name.encode()) <= limit or "\0" in name:
            raise ValueError(f"{parameter} must be text of 1 to {limit} bytes, got {name!r:.100}")
        return name

    def get_fingerprint(self) -> dict[str, Any]:
        return {"table": self._table_name}

    def describe_checkpoint(self) -> str:
        return f"the row {self._job_name!r} of the table {CHECKPOINT_TABLE_NAME}"

    # On the event loop.

    def encode(self, element: Any) -> tuple[Record, int]:
        row = element if type(element) is dict else convert_to_dict(element, "write_sql")
        values = (*row.values(),)
        classes = [type(value) for value in values]
        # Most rows are like the previous one, and comparing with it is faster than a lookup.
        if classes == self._previous_classes and [*row] == self._previous_keys:
            names = self._previous_names
        elif known_names := self._names_by_signature.get(signature := (*row, *classes)):
            names = self._previous_names = known_names
            self._previous_keys = list(names)
            self._previous_classes = classes
        else:
            names, values = self._convert_row(row, signature)
        if self.has_dead_letters:  # Otherwise such a value stops the job with or without the check.
            for name, value in zip(names, values, strict=True):
                sql_columns.check_value_fits(value, name, self._columns[name].type, self._dialect)
        if not self._rows_until_sample:
            self._rows_until_sample = _SIZE_SAMPLE_PERIOD
            self._row_bytes = 128 + allocated_bytes(values)
        self._rows_until_sample -= 1
        return (names, values), self._row_bytes

    def _convert_row(self, row: Mapping[str, Any], signature: tuple[Any, ...]) -> Record:
        if not row:
            raise ValueError("a row must have a column, and this element is empty")
        values = {name: sql_columns.normalize_value(value, name) for name, value in row.items()}
        with self._columns_lock:
            columns = self._widen_columns(values) if self._is_inferring else self._columns
            self._check_names(row, columns)
            converted = tuple(
                sql_columns.convert_value(value, name, columns[name].type, self._dialect)
                for name, value in values.items()
            )
            self._columns = columns
        names = tuple(row)
        if not set(self.inferred_schema or ()).issuperset(names):
            self.inferred_schema = sorted({*(self.inferred_schema or ()), *names})
        classes = signature[len(names) :]
        is_plain = sql_columns.PLAIN_CLASSES.issuperset(classes)
        is_unchanged = classes == tuple(map(type, converted))
        if is_plain and is_unchanged and len(self._names_by_signature) < _MAX_SIGNATURE_COUNT:
            self._names_by_signature[signature] = names
        return names, converted

    def _widen_columns(self, values: dict[str, Any]) -> dict[str, Column]:
        columns = dict(self._columns)
        for name, value in values.items():
            column = columns.get(self._check_identifier("a column name", name), Column(None))
            columns[name] = Column(sql_columns.widen_type(column.type, value))
        return columns

    def _check_names(self, names: Collection[str], columns: dict[str, Column]) -> None:
        table = f"the table {self._table_name!r}"
        if unknown := [name for name in names if name not in columns]:
            raise DestinationMismatchError(
                f"{table} lacks the columns {unknown}; it has {list(columns)}"
            )
        required = [name for name, column in columns.items() if column.is_required]
        if missing := [name for name in required if name not in names]:
            raise DestinationMismatchError(
                f"{table} requires the columns {missing}, got {list(names)}"
            )

    # On the writer thread.

    def open(self) -> bytes | None:
        database = self._database
        with database.translate_errors(ConnectionError, "open"), database.engine.connect() as probe:
            exists = sa.inspect(probe).has_table(self._table_name, self._schema)
        verb = "insert into" if exists else "create"
        with (
            database.translate_errors(PermissionError, f"{verb} {self._table_name!r} in"),
            database.engine.connect() as connection,
        ):
            if exists:
                self._adopt_table(connection)
                self._probe_insert(connection)
                if self._plan is not None and isinstance(spec := self._plan.element_spec(), dict):
                    self._check_names(spec, self._columns)
            else:
                self._probe_create(connection)
        with database.translate_errors(PermissionError, f"use {CHECKPOINT_TABLE_NAME} in"):
            self._checkpoint_row.create_table(database.engine)
            return self._checkpoint_row.read(database.engine)

    def _adopt_table(self, connection: sa.Connection) -> None:
        """Reflect the table, and check it against the declared or inferred columns."""
        metadata = sa.MetaData(schema=self._schema)
        table = sa.Table(self._table_name, metadata, autoload_with=connection, resolve_fks=False)
        columns = sql_columns.get_columns(table)
        if self._columns:
            self._check_names(self._columns, columns)
        for name, column in self._columns.items():
            expected = sql_columns.get_accepted_classes(column.type)
            actual = sql_columns.get_accepted_classes(columns[name].type)
            if (
                expected
                and actual
                and expected[0] not in actual
                and not isinstance(column.type, sa.Uuid)
            ):
                raise ValueError(
                    f"write_sql: the column {name!r} of the table {self._table_name!r} must have "
                    f"type {column.type!r}, got {columns[name].type!r}"
                )
        self._table = table
        self._columns = columns
        self._is_inferring = False

    def _probe_insert(self, connection: sa.Connection) -> None:
        assert self._table is not None
        columns = self._table.columns
        column = next((column for column in columns if not column.server_default), columns[0])
        no_rows = sa.select(sa.null()).where(sa.false())
        connection.execute(self._table.insert().from_select([column], no_rows))

    def _probe_create(self, connection: sa.Connection) -> None:
        metadata = sa.MetaData(schema=self._schema)
        table = sa.Table(f"aiopipe_{os.urandom(8).hex()}", metadata, sa.Column("id", sa.Integer))
        table.create(connection)
        table.drop(connection)

    def verify(self, state: Any) -> None:
        columns = {} if self._table is None else self._columns
        if missing := [name for name in self.inferred_schema or () if name not in columns]:
            raise CheckpointError(
                f"write_sql: job_name={self._job_name!r} has written the columns {missing} of the "
                f"table {self._table_name!r}, but they do not exist"
            )

    def commit(self, records: list[Record], checkpoint: bytes) -> None:
        with self._database.engine.begin() as connection:
            # This comes first: sqlite3 starts no transaction for a CREATE TABLE.
            self._checkpoint_row.write(connection, checkpoint)
            if self._table is None and (records or (self._columns and not self._is_inferring)):
                self._create_table(connection)
            for names, group in itertools.groupby(records, operator.itemgetter(0)):
                assert self._table is not None
                rows = list(map(operator.itemgetter(1), group))
                insert_rows(connection, self._table, names, rows)

    def _create_table(self, connection: sa.Connection) -> None:
        with self._columns_lock:
            self._is_inferring = False
            self._columns = {
                name: Column(sa.Text()) if column.type is None else column
                for name, column in self._columns.items()
            }
        if sa.inspect(connection).has_table(self._table_name, self._schema):
            self._adopt_table(connection)  # Another job has created it.
            return
        columns = [sa.Column(name, column.type) for name, column in self._columns.items()]
        self._table = sa.Table(self._table_name, sa.MetaData(schema=self._schema), *columns)
        self._table.create(connection)

    def close(self) -> None:
        self._database.engine.dispose()
