"""The array types that cross the native boundary."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = NDArray[np.int32]
Logits: TypeAlias = NDArray[np.float32]
Rows: TypeAlias = NDArray[np.float32]
"""[tokens, width]"""
State: TypeAlias = NDArray[np.uint8]
"""What a context remembers of a sequence, as libllama writes it."""
