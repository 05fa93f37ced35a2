"""Operators that read several inputs or inner streams."""
