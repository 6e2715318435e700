"""Copying a sequence's KV cells to other positions, on each kind of memory and of RoPE."""

import contextlib
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from paceline import CacheError
from paceline.native.batch import Span
from paceline.native.context import Context
from paceline.native.header import read_headers
from paceline.native.model import Model
from paceline.options import LoadOptions
from support.kv_cache import text
from support.tiny_models import KINDS

TOKENS = np.array(text(81), np.int32)
YARN = {"rope_scaling": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 512}
CASES = [
    *((kind, {}) for kind in KINDS if kind not in ("mamba", "bert", "t5", "gpt2")),
    *((kind, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}) for kind in ("llama", "qwen35")),
    *((kind, YARN) for kind in ("llama", "qwen35", "gpt-oss", "deepseek2")),
    *((kind, {"flash_attn": "off"}) for kind in ("llama", "gemma3")),
    *((kind, {"kv_unified": False}) for kind in ("llama", "gemma3", "qwen35")),
    ("llama", {"cache_type_k": "bf16"}),
]


@contextlib.contextmanager
def open_context(path, size=512, **options):
    options = LoadOptions(model=path, parallel=2, ubatch_size=128, **options)
    with (
        contextlib.closing(Model(read_headers([path]), options, "stock")) as model,
        contextlib.closing(Context(model, options, size, 2)) as context,
    ):
        yield context


def decode(context, sequence, start, tokens):
    outputs = context.decode([Span(sequence, start, tokens, 1)])
    return outputs[0][0].copy()


def first_keys(context, sequence):
    """Read the positions and the keys of the first full-attention layer from libllama's state."""
    state = context.memory.save(sequence).tobytes()
    offset = 12
    while not (count := struct.unpack_from("I", state, offset)[0]):  # the streams of other slots
        offset += 4
    fields = 6 if context.model.files.architecture.startswith("qwen35") else 3
    positions = np.frombuffer(state, np.int32, count * fields, offset + 4)[::fields]
    offset += 4 + 4 * fields * count + 16
    kind, row_bytes = struct.unpack_from("<iQ", state, offset)
    rows = np.frombuffer(state, np.uint8, count * row_bytes, offset + 12).reshape(count, -1)
    keys = quants.dequantize(rows, GGMLQuantizationType(kind))
    return sorted(positions), keys[np.argsort(positions)]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("distance", [-37, 300])
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_moved_tokens_equal_those_computed_at_the_new_positions(tiny, kind, options, distance):
    rounding = 0.05 if "cache_type_k" in options else 0.01
    with open_context(tiny(kind, width=256), **options) as context:
        decode(context, 0, 50, TOKENS[:-1])
        copy = context.memory.copy_range(0, 50, distance)
        context.memory.remove(0)
        context.memory.append_range(1, copy)
        positions, keys = first_keys(context, 1)
        logits = decode(context, 1, 130 + distance, TOKENS[-1:])

        decode(context, 0, 50 + distance, TOKENS[:-1])
        expected_positions, expected_keys = first_keys(context, 0)
        assert positions == expected_positions == list(range(50 + distance, 130 + distance))
        assert relative_error(keys, expected_keys) < rounding
        expected = decode(context, 0, 130 + distance, TOKENS[-1:])
        assert relative_error(logits, expected) < 5 * rounding


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_a_splice_that_changes_nothing_restores_the_same_state(tiny, kind, options):
    with open_context(tiny(kind, width=256), **options) as context:
        memory = context.memory
        decode(context, 0, 0, TOKENS[:30])
        prefix = memory.save(0)
        decode(context, 0, 30, TOKENS[30:-1])
        whole = memory.save(0)
        copy = memory.copy_range(0, 30, 0)
        assert np.array_equal(memory.save(0), whole)

        logits = []
        for state in (whole, prefix):
            memory.clear()
            memory.load(0, state)
            if state is prefix:
                memory.append_range(0, copy)
            logits.append(decode(context, 0, 80, TOKENS[-1:]))
        # The stock kernels add up a window's cells in the order in which they lie.
        assert relative_error(*logits) <= (0.01 if context.model.sliding_window else 0)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
def test_a_full_cache_refuses_a_range_and_changes_nothing(tiny, kind):
    with open_context(tiny(kind), size=256) as context:
        decode(context, 0, 0, TOKENS)
        decode(context, 1, 0, TOKENS)
        copy = context.memory.copy_range(0, 0, 81)
        context.memory.append_range(0, copy)
        before = [context.memory.save(sequence) for sequence in (0, 1)]
        with pytest.raises(CacheError, match="the KV cache is full"):
            context.memory.append_range(1, copy)
        assert all(np.array_equal(context.memory.save(n), before[n]) for n in (0, 1))


def test_a_window_that_is_no_longer_cached_is_refused(tiny):
    with open_context(tiny("gemma3")) as context:
        decode(context, 0, 0, TOKENS)
        context.memory.load(0, context.memory.save(0))  # which keeps only the last window
        context.memory.remove(0, 70)
        before = context.memory.save(0)
        with pytest.raises(CacheError, match="left the sliding window"):
            context.memory.copy_range(0, 10, 5)
        assert np.array_equal(context.memory.save(0), before)
