"""Operators that group elements, or split groups."""
