"""ggml's numbers for the types of tensors."""

from enum import IntEnum


class TensorType(IntEnum):
    """Only those that Paceline names: the types of a KV cache, and of tables that it reads."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    IQ4_NL = 20
    I64 = 27
    BF16 = 30
    F8_E4M3 = 43
