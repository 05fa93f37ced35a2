"""Operators that transform or drop single elements."""
