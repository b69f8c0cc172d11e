"""Whole models, built from Ridgeline's modules."""

from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.cache import Evo2Cache
from ridgeline.models.evo2.generation import Generation
from ridgeline.models.evo2.training.folder import LogEntry
from ridgeline.models.evo2.training.options import Training
from ridgeline.models.evo2.training.run import finetune

__all__ = ["Evo2", "Evo2Cache", "Generation", "LogEntry", "Training", "finetune"]
