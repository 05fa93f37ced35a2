"""The sink of `write_sql`, on SQLAlchemy Core."""

from aiopipe.core.optional_imports import import_optional

import_optional("sqlalchemy", "sql", "write_sql")
