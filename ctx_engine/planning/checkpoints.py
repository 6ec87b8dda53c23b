"""Where a prompt should keep the state of its windowed or recurrent layers, so that later orders can branch there.

vLLM keeps it at a prompt's end, and at a branch only after a request has missed there.
"""

import math
from collections.abc import Sequence

from ctx_engine.planning.forecast import Forecast
from ctx_engine.planning.request import PlannerRequest

MAX_CHECKPOINTS = 4  # of a prompt; each holds memory, and ends a recurrent model's forward pass


def select_checkpoints(
    request: PlannerRequest, path: Sequence[int], forecast: Forecast, num_cached: int, block_size: int
) -> list[int]:
    """Returns the block boundaries after `num_cached` at which the neighbors would gain most, ascending."""
    gains, position = dict[int, float](), request.prefix_len
    for key, num_branches in zip(path, forecast.count_branches(path), strict=False):
        position += request.first_group.lengths[key]
        end = position - position % block_size
        gains[end] = gains.get(end, 0) + num_branches * (end - num_cached)
    gains[request.transient_start - request.transient_start % block_size] = math.inf  # where the next turn branches
    candidates = sorted((end for end, gain in gains.items() if end > num_cached and gain > 0), key=gains.__getitem__)
    return sorted(candidates[-MAX_CHECKPOINTS:])
