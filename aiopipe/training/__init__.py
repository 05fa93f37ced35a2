"""Loaders for training frameworks. Only `aiopipe.training.transformers` imports its framework."""

from aiopipe.training.lightning import LightningLoader
from aiopipe.training.loader import Loader

__all__ = ["LightningLoader", "Loader"]
