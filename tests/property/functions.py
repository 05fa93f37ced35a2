"""User functions for generated pipelines. Each accepts any element, so steps compose freely."""

import zlib

import numpy as np

import aiopipe as ap

__all__ = [
    "accumulate",
    "accumulate_until_limit",
    "add_noise",
    "make_failing",
    "make_mutable",
    "make_predicate",
    "make_records",
    "make_sequence",
    "np",
    "to_integer",
    "update_window_in_place",
]


def format_value(value):
    """Return a canonical string that distinguishes values by both type and content."""
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype.name}{value.shape or ''}:{value.tolist()}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | ap.Window):
        return f"{type(value).__name__}({', '.join(map(format_value, value))})"
    return repr(value)


def to_integer(element):
    """Return an integer unchanged, and a small hash of any other value."""
    if isinstance(element, int | np.integer):
        return int(element)
    return zlib.crc32(format_value(element).encode()) % 1000


def make_failing(modulus, remainder, error=ValueError, fn=lambda element: element):
    """Wrap `fn` so that it raises `error` for the elements of one residue class."""

    def call_or_raise(*arguments):
        if to_integer(arguments[-1]) % modulus == remainder:
            raise error(f"bad {to_integer(arguments[-1])}")
        return fn(*arguments)

    return call_or_raise


def make_predicate(modulus, remainder):
    return lambda element: to_integer(element) % modulus != remainder


def make_mutable(element):
    """Return a new mutable value that has no other reference."""
    return {"n": to_integer(element), "parts": [np.full(2, to_integer(element))]}


def make_sequence(element):
    """Return a list of 1 to 4 integers."""
    return [to_integer(element) + offset for offset in range(1 + to_integer(element) % 4)]


def make_records(count):
    return [{"id": n, "tags": [n] * (n % 3)} for n in range(count)]


def add_noise(element, generator):
    return to_integer(element) + 10 * int(generator.integers(100))


def accumulate(total, element):
    return total + to_integer(element), total + to_integer(element)


def accumulate_until_limit(total, element):
    if total > 20:
        raise ap.EndOfStream
    return accumulate(total, element)


def update_window_in_place(latest, element):
    """A `scan` function that mutates its state and also outputs it."""
    latest[:] = [*latest[-1:], to_integer(element)]
    return latest, latest
