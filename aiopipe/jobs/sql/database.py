"""The connection of `write_sql`, and its bulk inserts. Everything here blocks."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from aiopipe.elements.redaction import REDACTED, redact_text

# A statement with many rows is faster than one for each, and a driver releases the GIL less often.
_PARAMETERS_PER_STATEMENT = 500


class Database:
    """An engine whose label and errors contain no credentials."""

    def __init__(self, url: Any) -> None:
        try:
            self._url = sa.make_url(url)
        except sa.exc.ArgumentError, ValueError:
            self._url = sa.URL.create("")
        # With an unescaped "@" in the password, its remainder is parsed as the host.
        if not self._url.drivername or "@" in f"{self._url.host}{self._url.port}":
            raise ValueError(
                "write_sql: url must be a database URL such as 'sqlite:///results.db', with any "
                "special characters of its password percent-encoded"
            )
        address = self._url.host, self._url.port, self._url.database
        self.label = str(sa.URL.create(self._url.drivername, None, None, *address))
        self.engine = sa.create_engine(self._url, hide_parameters=True, pool_pre_ping=True)

    @contextlib.contextmanager
    def translate_errors(self, error_class: type[Exception], action: str) -> Iterator[None]:
        """Raise a driver's error as `error_class`, without its statement or credentials."""
        try:
            yield
            return
        except sa.exc.DBAPIError as error:
            reason = redact_text(str(error.orig)).strip()
        for secret in (self._url.password, *self._url.normalized_query.get("password", ())):
            reason = reason.replace(secret, REDACTED) if secret else reason
        raise error_class(f"write_sql: cannot {action} {self.label}: {reason}")


def insert_rows(
    connection: sa.Connection,
    table: sa.Table,
    names: tuple[str, ...],
    rows: Sequence[Sequence[Any]],
) -> None:
    """Insert `rows`, whose values belong to the columns `names`."""
    dialect = connection.dialect
    width = len(names)
    values = list(itertools.chain.from_iterable(rows))
    for index, name in enumerate(names):
        if process := table.columns[name].type.dialect_impl(dialect).bind_processor(dialect):
            column = values[index::width]
            values[index::width] = [None if value is None else process(value) for value in column]
    row_count = 1
    if dialect.supports_multivalues_insert:
        row_count = max(1, _PARAMETERS_PER_STATEMENT // width)
    split_index = len(rows) // row_count * row_count * width
    for count, chunk in ((row_count, values[:split_index]), (1, values[split_index:])):
        if chunk:
            statement, keys = _compile_insert(dialect, table, names, count)
            parameters: list[Any] = list(itertools.batched(chunk, len(keys), strict=True))
            if not dialect.positional:
                parameters = [dict(zip(keys, group, strict=True)) for group in parameters]
            connection.exec_driver_sql(statement, parameters)


@functools.lru_cache(maxsize=64)
def _compile_insert(
    dialect: sa.Dialect, table: sa.Table, names: tuple[str, ...], row_count: int
) -> tuple[str, list[str]]:
    """Return a statement that inserts `row_count` rows, and the names of its parameters."""
    columns = [sa.column(name, table.columns[name].type) for name in names]
    keys = [f"aiopipe_{index}" for index in range(row_count * len(columns))]
    rows = [
        {
            column.name: sa.bindparam(key, type_=column.type)
            for column, key in zip(columns, row_keys, strict=True)
        }
        for row_keys in itertools.batched(keys, len(columns), strict=True)
    ]
    statement = sa.insert(sa.table(table.name, *columns, schema=table.schema)).values(rows)
    return str(statement.compile(dialect=dialect)), keys
