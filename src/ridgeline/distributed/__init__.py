"""Context parallelism: one sequence split over the ranks of a process group, which exchange only halos and states.

Each rank passes its own shard, and the ranks' shards follow each other in time. Their lengths may differ, and may be
0. All ranks must make the same calls, forward and backward.
"""

from ridgeline.distributed.api import causal_conv1d, hyena_fir, hyena_modal, selective_scan, ssd
from ridgeline.distributed.mixers import context_parallel

__all__ = ["causal_conv1d", "context_parallel", "hyena_fir", "hyena_modal", "selective_scan", "ssd"]
