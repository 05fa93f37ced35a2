"""Base classes that let the layers below `Dataset` recognize datasets used as elements."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, overload

import numpy as np


class DatasetBase:
    """The base of `Dataset`."""

    __slots__ = ()

    @property
    def element_spec(self) -> Any:
        raise NotImplementedError

    @property
    def _plan(self) -> Any:
        raise NotImplementedError


class WindowItems[T](DatasetBase):
    """The sequence interface of `Window`."""

    __slots__ = ()
    _items: Sequence[T]
    window_class: ClassVar[type[WindowItems[Any]]]
    """The `Window` class. It is a `Dataset`, so dataset.py defines it and sets this attribute."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = tuple(items)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return bool(self._items)

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> T | Self:
        return type(self)(self._items[index]) if isinstance(index, slice) else self._items[index]

    def index(self, value: Any) -> int:
        """Return the index of the first element that equals `value`."""
        return self._items.index(value)

    def count(self, value: Any) -> int:
        """Return the number of elements that equal `value`."""
        return self._items.count(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self._items, dtype=dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WindowItems | list | tuple):
            return NotImplemented
        return self._items == tuple(other)

    def __hash__(self) -> int:
        return hash(self._items)

    def __repr__(self) -> str:
        return f"Window({list(self._items)!r})"


Sequence.register(WindowItems)
