"""The keys and tensor shapes that libllama expects of each architecture, at a tiny size.

Shapes are in numpy's order: a matrix is (outputs, inputs).
"""

from typing import NamedTuple

KV_HEADS = 2
EXPERTS = 4
CONVOLUTION = 4


class Sizes(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    context_length: int
    sliding_window: int
    state: int
    state_heads: int
    mtp: int

    @property
    def heads(self):
        return max(4, self.width // 256)

    @property
    def head(self):
        return self.width // self.heads

    @property
    def kv(self):
        return self.head * KV_HEADS

    @property
    def hidden(self):
        return self.width * 2


class Layout(NamedTuple):
    keys: dict  # Without the architecture's prefix.
    shapes: dict


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def biases(shapes, *names):
    return {f"{name}.bias": shapes[f"{name}.weight"][:-1] for name in names}


def norms(size, *names):
    return weights(**dict.fromkeys(names, (size,)))


def prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def stack(layers):
    return {
        f"blk.{index}.{name}": shape
        for index, layer in enumerate(layers)
        for name, shape in layer.items()
    }


def attention(s, kv=None):
    square, narrow = (s.width, s.width), (kv or s.kv, s.width)
    return weights(
        attn_norm=(s.width,), attn_q=square, attn_k=narrow, attn_v=narrow, attn_output=square
    )


def head_norms(s):
    return norms(s.head, "attn_q_norm", "attn_k_norm")


def feed_forward(s, norm="ffn_norm"):
    up = (s.hidden, s.width)
    return norms(s.width, norm) | weights(ffn_gate=up, ffn_up=up, ffn_down=up[::-1])


def experts(s, norm="ffn_norm"):
    return norms(s.width, norm) | weights(
        ffn_gate_inp=(EXPERTS, s.width),
        ffn_gate_exps=(EXPERTS, s.hidden, s.width),
        ffn_up_exps=(EXPERTS, s.hidden, s.width),
        ffn_down_exps=(EXPERTS, s.width, s.hidden),
    )


def shared_expert(s):
    up = (s.hidden, s.width)
    return weights(ffn_gate_shexp=up, ffn_up_shexp=up, ffn_down_shexp=up[::-1])


def common_keys(s):
    return {
        "context_length": s.context_length,
        "embedding_length": s.width,
        "feed_forward_length": s.hidden,
        "block_count": s.layers,
        "attention.head_count": s.heads,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def window_keys(s):
    return {"attention.sliding_window": s.sliding_window, "attention.sliding_window_pattern": 2}


def expert_keys(s):
    return {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": s.hidden}


def shared_expert_keys(s):
    return {"expert_shared_count": 1, "expert_shared_feed_forward_length": s.hidden}


def hybrid_keys(s):
    """Make every other layer recurrent, from the first on, by giving it no KV heads."""
    return {"attention.head_count_kv": [0, KV_HEADS] * (s.layers // 2)}


def mtp_keys(s):
    return {"nextn_predict_layers": s.mtp, "block_count": s.layers + s.mtp} if s.mtp else {}


def mtp_inputs(s):
    shapes = weights(eh_proj=(s.width, 2 * s.width)) | norms(s.width, "enorm", "hnorm")
    return prefixed("nextn.", shapes)


def state_keys(s, inner):
    return {
        "ssm.conv_kernel": CONVOLUTION,
        "ssm.state_size": s.state,
        "ssm.time_step_rank": s.state_heads,
        "ssm.inner_size": inner,
    }


def decoder(s, layers, keys=None, *, own_head=True):
    table = (s.vocabulary, s.width)
    shapes = weights(token_embd=table, output_norm=(s.width,)) | stack(layers)
    if own_head:
        shapes |= weights(output=table)
    return Layout(common_keys(s) | (keys or {}), shapes)


def llama(s):
    return decoder(s, [attention(s) | feed_forward(s)] * s.layers)


def qwen2(s):
    layer = attention(s) | feed_forward(s)
    return decoder(s, [layer | biases(layer, "attn_q", "attn_k", "attn_v")] * s.layers)


def cogvlm(s):
    up = (s.hidden, s.width)
    fused = {"attn_qkv": (3 * s.width, s.width), "attn_output": (s.width, s.width)}
    visual = prefixed("vis_", weights(**fused, gate=up, up=up, down=up[::-1]))
    layer = norms(s.width, "attn_norm") | weights(**fused) | feed_forward(s) | visual
    return decoder(s, [layer] * s.layers, {"attention.head_count_kv": s.heads})


def phi3(s):
    layer = norms(s.width, "attn_norm", "ffn_norm") | weights(
        attn_qkv=(s.width + 2 * s.kv, s.width),
        attn_output=(s.width, s.width),
        ffn_up=(2 * s.hidden, s.width),
        ffn_down=(s.width, s.hidden),
    )
    return decoder(s, [layer] * s.layers)


def gemma_layer(s):
    return attention(s) | feed_forward(s) | norms(s.width, "post_attention_norm", "post_ffw_norm")


def gemma2(s):
    # Caps low enough to bite at this size.
    caps = {"attn_logit_softcapping": 10.0, "final_logit_softcapping": 30.0}
    return decoder(s, [gemma_layer(s)] * s.layers, window_keys(s) | caps, own_head=False)


def gemma3(s):
    return decoder(s, [gemma_layer(s) | head_norms(s)] * s.layers, window_keys(s))


def gpt_oss(s):
    layer = attention(s) | experts(s, "post_attention_norm") | weights(attn_sinks=(s.heads,))
    layer |= biases(layer, "attn_q", "attn_k", "attn_v", "attn_output")
    layer |= biases(layer, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    return decoder(s, [layer] * s.layers, window_keys(s) | expert_keys(s))


def qwen3moe(s):
    return decoder(s, [attention(s) | head_norms(s) | experts(s)] * s.layers, expert_keys(s))


def deepseek2(s):
    """Multi-head latent attention (MLA), with experts in every layer but the first."""
    rank, rope = s.width // 2, 16  # The sizes of a latent vector, and of a key's rotated part.
    head = s.width // 2  # A multiple of 32, so that `attn_k_b` can be quantized.
    latent = norms(rank, "attn_q_a_norm", "attn_kv_a_norm") | weights(
        attn_norm=(s.width,),
        attn_q_a=(rank, s.width),
        attn_q_b=(s.heads * (head + rope), rank),
        attn_kv_a_mqa=(rank + rope, s.width),
        attn_k_b=(s.heads, rank, head),
        attn_v_b=(s.heads, s.head, rank),
        attn_output=(s.width, s.width),
    )
    sparse = latent | experts(s) | shared_expert(s) | {"exp_probs_b.bias": (EXPERTS,)}
    keys = expert_keys(s) | shared_expert_keys(s)
    keys |= {
        "leading_dense_block_count": 1,
        "expert_gating_func": 2,  # The sigmoid, as in DeepSeek-V3.
        "expert_weights_norm": True,
        "rope.dimension_count": rope,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rope,
        "attention.value_length": rank,
        "attention.key_length_mla": head + rope,
        "attention.value_length_mla": s.head,
    }
    return decoder(s, [latent | feed_forward(s)] + [sparse] * (s.layers - 1), keys)


def mamba(s):
    inner = 2 * s.width
    layer = weights(
        attn_norm=(s.width,),
        ssm_in=(2 * inner, s.width),
        ssm_conv1d=(inner, CONVOLUTION),
        ssm_x=(s.state_heads + 2 * s.state, inner),
        ssm_dt=(inner, s.state_heads),
        ssm_out=(s.width, inner),
    )
    layer |= biases(layer, "ssm_conv1d", "ssm_dt") | {"ssm_a": (inner, s.state), "ssm_d": (inner,)}
    no_attention = {"attention.head_count": 0, "attention.head_count_kv": 0}
    return decoder(s, [layer] * s.layers, state_keys(s, inner) | no_attention)


def granitehybrid(s):
    """Mamba-2 layers alternate with attention that has no RoPE, as in Granite 4.0-H."""
    groups, inner = 1, 2 * s.width
    mixed = inner + 2 * groups * s.state
    per_head = (s.state_heads, 1)
    mamba2 = {"ssm_dt.bias": (s.state_heads,), "ssm_a": per_head, "ssm_d": per_head} | weights(
        attn_norm=(s.width,),
        ssm_in=(inner + mixed + s.state_heads, s.width),
        ssm_conv1d=(mixed, CONVOLUTION),
        ssm_norm=(groups, inner // groups),
        ssm_out=(s.width, inner),
    )
    mamba2 |= biases(mamba2, "ssm_conv1d")
    keys = state_keys(s, inner) | hybrid_keys(s) | expert_keys(s) | shared_expert_keys(s)
    keys |= {"ssm.group_count": groups, "rope.scaling.finetuned": False}
    rest = experts(s) | shared_expert(s)
    return decoder(s, [mamba2 | rest, attention(s) | rest] * (s.layers // 2), keys)


def lfm2(s):
    """Gated short convolutions alternate with attention."""
    shapes = weights(
        conv=(s.width, CONVOLUTION), in_proj=(3 * s.width, s.width), out_proj=(s.width, s.width)
    )
    convolution = norms(s.width, "attn_norm") | prefixed("shortconv.", shapes)
    pair = [convolution | feed_forward(s), attention(s) | head_norms(s) | feed_forward(s)]
    layout = decoder(s, pair * (s.layers // 2), hybrid_keys(s) | {"shortconv.l_cache": CONVOLUTION})
    layout.shapes["token_embd_norm.weight"] = layout.shapes.pop("output_norm.weight")
    return layout


def qwen35(s):
    return gated_delta_net(s, feed_forward(s, "post_attention_norm"), {})


def qwen35moe(s):
    rest = experts(s, "post_attention_norm") | shared_expert(s)
    rest |= weights(ffn_gate_inp_shexp=(s.width,))
    return gated_delta_net(s, rest, expert_keys(s) | shared_expert_keys(s))


def gated_delta_net(s, rest, rest_keys):
    """Qwen3.5, in which linear attention alternates with full. `rest` ends each layer."""
    groups, inner = s.state_heads // 2, s.state * s.state_heads
    mixed = 2 * s.state * groups + inner
    linear = {"ssm_dt.bias": (s.state_heads,), "ssm_a": (s.state_heads,)} | weights(
        attn_norm=(s.width,),
        attn_qkv=(mixed, s.width),
        attn_gate=(inner, s.width),
        ssm_conv1d=(mixed, CONVOLUTION),
        ssm_alpha=(s.state_heads, s.width),
        ssm_beta=(s.state_heads, s.width),
        ssm_norm=(s.state,),
        ssm_out=(s.width, inner),
    )
    full = attention(s) | head_norms(s) | weights(attn_q=(2 * s.width, s.width))
    keys = state_keys(s, inner) | mtp_keys(s) | rest_keys
    keys |= {
        "ssm.group_count": groups,
        "full_attention_interval": 2,
        "rope.dimension_sections": [s.head // 4, s.head // 8, s.head // 8, 0],
    }
    layers = [linear | rest, full | rest] * (s.layers // 2)
    return decoder(s, layers + [full | rest | mtp_inputs(s)] * s.mtp, keys)


def step35(s):
    layer = attention(s) | feed_forward(s)
    keys = window_keys(s) | {"expert_feed_forward_length": s.hidden} | mtp_keys(s)
    keys["attention.sliding_window_pattern"] = [i != 1 for i in range(s.layers + s.mtp)]
    return decoder(s, [layer] * s.layers + [layer | mtp_inputs(s)] * s.mtp, keys)


def gemma4_keys(s, head):
    sizes = ("key_length", "value_length", "key_length_swa", "value_length_swa")
    return {f"attention.{name}": head for name in sizes} | {
        "attention.sliding_window": s.sliding_window,
        "attention.sliding_window_pattern": [i % 2 == 0 for i in range(s.layers)],
    }


def gemma4(s):
    """The layers after the first two have no cells of their own."""
    layers = [gemma_layer(s) | head_norms(s)] * s.layers
    keys = gemma4_keys(s, s.head) | {
        "embedding_length_per_layer_input": 0,
        "attention.shared_kv_layers": s.layers - 2,
    }
    layout = decoder(s, layers, keys)
    return layout._replace(shapes=layout.shapes | weights(rope_freqs=(s.head // 2,)))


def gpt2(s):
    """Positions are learned embeddings, which are added to the tokens'."""
    layer = weights(attn_qkv=(3 * s.width, s.width), attn_output=(s.width, s.width))
    layer |= weights(ffn_up=(s.hidden, s.width), ffn_down=(s.width, s.hidden))
    layer |= norms(s.width, "attn_norm", "ffn_norm")
    layer |= {name.replace("weight", "bias"): shape[:1] for name, shape in layer.items()}
    keys = {"attention.head_count_kv": s.heads, "attention.layer_norm_epsilon": 1e-5}
    layout = decoder(s, [layer] * s.layers, keys)
    layout.shapes.update(weights(position_embd=(s.context_length, s.width)))
    layout.shapes["output_norm.bias"] = (s.width,)
    return layout


def bitnet(s):
    sub_norms = weights(attn_sub_norm=(s.width,), ffn_sub_norm=(s.hidden,))
    return decoder(s, [attention(s) | feed_forward(s) | sub_norms] * s.layers, own_head=False)


def t5(s):
    buckets, table = 32, (s.vocabulary, s.width)
    attend = attention(s, kv=s.width)
    attend["attn_o.weight"] = attend.pop("attn_output.weight")
    layer = attend | feed_forward(s) | weights(attn_rel_b=(buckets, s.heads))
    end = norms(s.width, "output_norm")
    shapes = weights(token_embd=table, output=table)
    shapes |= prefixed("enc.", stack([layer] * s.layers) | end)
    shapes |= prefixed("dec.", stack([layer | prefixed("cross_", attend)] * s.layers) | end)
    keys = {
        "attention.head_count_kv": s.heads,
        "attention.relative_buckets_count": buckets,
        "decoder_start_token_id": 0,
    }
    return Layout(common_keys(s) | keys, shapes)


def bert(s):
    layer = attention(s, kv=s.width) | feed_forward(s, "layer_output_norm")
    layer["attn_output_norm.weight"] = layer.pop("attn_norm.weight")
    del layer["ffn_gate.weight"]
    layer |= biases(layer, "ffn_up", "ffn_down")
    layer |= {"attn_output_norm.bias": (s.width,), "layer_output_norm.bias": (s.width,)}
    shapes = {"token_embd_norm.bias": (s.width,)} | weights(
        token_embd=(s.vocabulary, s.width),
        position_embd=(s.context_length, s.width),
        token_embd_norm=(s.width,),
    )
    keys = {
        "attention.head_count_kv": s.heads,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.causal": False,
        "pooling_type": 1,  # The mean.
    }
    return Layout(common_keys(s) | keys, shapes | stack([layer] * s.layers))


LAYOUTS = {
    layout.__name__.replace("_", "-"): layout
    for layout in (
        *(llama, qwen2, phi3, gemma2, gemma3, gpt_oss, qwen3moe),
        *(mamba, qwen35, bitnet, t5, bert, cogvlm, step35, gemma4),
        *(qwen35moe, lfm2, granitehybrid, deepseek2, gpt2),
    )
}
DIFFUSION_LAYOUTS = {"dream": qwen2, "llada": llama, "llada-moe": qwen3moe, "rnd1": qwen3moe}
