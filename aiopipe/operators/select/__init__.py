"""Operators that select, reorder or repeat elements."""
