"""The keys and tensor shapes of heads with files of their own, for a target of these sizes."""

from support.tiny_layouts import (
    Layout,
    attention,
    common_keys,
    feed_forward,
    gemma4_keys,
    head_norms,
    norms,
    qwen35,
    stack,
    weights,
)

BLOCK, RANK, CANDIDATES = 8, 16, 6


def mtp_alone(s):
    keys, shapes = qwen35(s._replace(mtp=1))
    last = f"blk.{s.layers}."
    return Layout(keys, {n: shapes[n] for n in shapes if n.startswith(last) or "blk." not in n})


def assistant(s):
    own = s._replace(width=s.width // 2, layers=2)
    inner = s.heads * s.head
    layer = feed_forward(own) | norms(
        own.width, "attn_norm", "post_attention_norm", "post_ffw_norm"
    )
    layer |= weights(attn_q=(inner, own.width), attn_output=(own.width, inner))
    layer |= weights(attn_q_norm=(s.head,), layer_output_scale=(1,))
    shapes = stack([layer] * own.layers) | {
        "nextn.pre_projection.weight": (own.width, 2 * s.width),
        "nextn.post_projection.weight": (s.width, own.width),
    }
    shapes |= weights(
        token_embd=(s.vocabulary, own.width), output_norm=(own.width,), rope_freqs=(s.head // 2,)
    )
    keys = {"embedding_length_out": s.width, "nextn_predict_layers": own.layers}
    return Layout(common_keys(own) | gemma4_keys(own, s.head) | keys, shapes)


def eagle3(s):
    layer = attention(s) | feed_forward(s) | norms(s.width, "attn_norm_2")
    for name in ("attn_q.weight", "attn_k.weight", "attn_v.weight"):
        layer[name] = (layer[name][0], 2 * s.width)
    keys = {"block_count": 1, "target_layers": [1, 0, s.layers - 1], "target_hidden_size": s.width}
    shapes = weights(fc=(s.width, 3 * s.width), output_norm=(s.width,)) | stack([layer])
    return Layout(common_keys(s) | keys, shapes)


def dflash(s, more=None):
    """It reads every layer of a tiny target, and has a fifth as many as a large one."""
    own_layers = max(2, s.layers // 5)
    taps = list(range(s.layers - 1, -1, -max(1, s.layers // 5)))[:5][::-1]
    layer = attention(s) | head_norms(s) | feed_forward(s) | (more or {})
    keys = {"block_count": own_layers, "target_layers": taps, "block_size": BLOCK}
    shapes = weights(fc=(s.width, len(taps) * s.width)) | stack([layer] * own_layers)
    return Layout(common_keys(s) | keys, shapes | norms(s.width, "output_norm", "enc.output_norm"))


def dflash2(s):
    kernel, group = 2, 16
    convolutions = {}
    for part in ("attn", "ffn"):
        convolutions[f"{part}_conv_base"] = (2, kernel, s.width)
        convolutions[f"{part}_conv_proj.weight"] = (2 * kernel * s.width // group, s.width)
    keys, shapes = dflash(s, convolutions)
    keys |= {"selector_rank": RANK, "selector_top_k": CANDIDATES}
    keys |= {"conv_kernel_size": kernel, "conv_group_size": group}
    table = (s.vocabulary, RANK)
    selector = weights(
        selector_hidden=(RANK, s.width), selector_predecessor=table, selector_successor=table
    )
    return Layout(keys, shapes | selector)


def dspark(s):
    keys, shapes = dflash(s)
    table = (s.vocabulary, RANK)
    more = weights(markov_w1=table, markov_w2=table, conf_proj=(1, s.width + RANK))
    return Layout(keys, shapes | more)


# By kind: the architecture, and the layout.
HEAD_LAYOUTS = {
    "mtp-alone": ("qwen35", mtp_alone),
    "assistant": ("gemma4-assistant", assistant),
    "eagle3": ("eagle3", eagle3),
    **{layout.__name__: ("dflash", layout) for layout in (dflash, dflash2, dspark)},
}
