"""Transforms: the user's, and the three that come with the relay."""

from .mask import Mask, Masks, mask
from .outbox import outbox
from .pipeline import Pipeline, read_transforms
from .record import Record, Transform
from .skip import skip

__all__ = [
    "Mask",
    "Masks",
    "Pipeline",
    "Record",
    "Transform",
    "mask",
    "outbox",
    "read_transforms",
    "skip",
]
