"""Every route, by its description alone."""

import pytest

from ridgeline.ops.hadamard import matrices, routes
from tests.common import GPUS, KIB

MOST_VALUES = 128  # in a thread's registers


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("element_bytes", [2, 4])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_each_bit_is_mixed_once_within_the_gpu_s_limits(gpu, element_bytes, is_plain):
    for size in matrices.SIZES:
        route, (order, power) = routes.choose(gpu, size, element_bytes, is_plain), matrices.factors(size)
        assert order << power == size
        halves = 49152 if gpu.shared_bytes > 163 * KIB and element_bytes == 2 else 32768
        assert len(route) == 1 + (size > (halves if gpu.shared_bytes > 99 * KIB else 20480))
        mixed = []
        for work in route:
            first = work.phases[0]
            lanes = [bit for bit in range(20) if bit not in first.held][:5]
            mixed += [bit for i, bit in enumerate(lanes) if work.mixed_lanes >> i & 1]
            mixed += [bit for phase in work.phases for bit in phase.mixed]
            assert work.shared_bytes <= gpu.shared_bytes
            assert work.tile % (work.order << work.power) == 0
            assert work.groups(first) % (work.threads if work.groups(first) > work.threads else 32) == 0
            assert all(work.tile // work.groups(phase) <= MOST_VALUES for phase in work.phases)
        assert sorted(mixed) == list(range(power)), size
        assert sum(phase.has_core for work in route for phase in work.phases) == (order > 1)
