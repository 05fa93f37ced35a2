"""Operators that leave the element sequence unchanged."""
