import numpy as np
from numpy.typing import ArrayLike, NDArray

def plan(
    offsets: ArrayLike, documents: ArrayLike, lengths: ArrayLike, head: int, block: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
