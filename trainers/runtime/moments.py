"""How much memory each optimizer's moments take."""

import math

BLOCK = 256  # 8-bit values that share one scale, as bitsandbytes' kernels require
MIN_SIZE_FOR_8_BITS = 4096  # elements. Smaller weights, such as norms, keep fp32 moments.


def moment_bytes(optimizer: str, elements: int) -> int:
    """The size of both moments of one weight, for a choice of `train.optimizer`."""
    if optimizer == "adamw_8bit" and elements >= MIN_SIZE_FOR_8_BITS:
        return 2 * (elements + 4 * math.ceil(elements / BLOCK))
    return 2 * elements * (2 if optimizer == "adamw_bf16" else 4)
