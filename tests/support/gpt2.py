"""GPT-2 as a GGUF file, since Paceline's own converter does not take it."""

import json
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, TokenType, quants
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download

LAYERS, WIDTH, HEADS, CONTEXT = 12, 768, 12, 1024
OUTER = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"}
INNER = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def write_gpt2(path):
    def fetch(name):
        return Path(hf_hub_download("openai-community/gpt2", name))

    writer = GGUFWriter(path, "gpt2")
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(4 * WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)

    ids = json.loads(fetch("vocab.json").read_text())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([TokenType.NORMAL] * (len(ids) - 1) + [TokenType.CONTROL])
    writer.add_token_merges(fetch("merges.txt").read_text().splitlines()[1:])
    writer.add_bos_token_id(len(ids) - 1)
    writer.add_eos_token_id(len(ids) - 1)

    inner = {f"h.{i}.{old}": f"blk.{i}.{new}" for i in range(LAYERS) for old, new in INNER.items()}
    for name, tensor in SafetensorsLocal(fetch("model.safetensors")).tensors.items():
        module, _, kind = name.rpartition(".")
        if renamed := OUTER.get(module) or inner.get(module):
            values = np.asarray(tensor.mmap_bytes()).view(np.float32).reshape(tensor.shape)
            is_matrix = values.ndim == 2 and module != "wpe"
            stored = GGMLQuantizationType["Q8_0" if is_matrix else "F32"]
            rows = np.ascontiguousarray(values.T if module in inner else values)
            writer.add_tensor(f"{renamed}.{kind}", quants.quantize(rows, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
