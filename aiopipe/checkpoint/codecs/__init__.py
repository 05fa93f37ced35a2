"""Conversion of values to msgpack data and back."""
