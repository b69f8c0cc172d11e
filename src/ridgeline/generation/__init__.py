"""A generation loop for any model. On a GPU it replays each step, sampling included, as one CUDA graph."""

from ridgeline.generation.loop import Generated, generate
from ridgeline.generation.sampling import Sampling
from ridgeline.generation.workspace import Decoder, release

__all__ = ["Decoder", "Generated", "Sampling", "generate", "release"]
