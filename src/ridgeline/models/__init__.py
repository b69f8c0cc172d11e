"""Whole models, built from Ridgeline's modules."""

from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.cache import Evo2Cache
from ridgeline.models.evo2.generation import Generation

__all__ = ["Evo2", "Evo2Cache", "Generation"]
