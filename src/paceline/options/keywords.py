# Generated from the option classes by `.venv/bin/python -m scripts.generate_options`. Do not edit.
# ruff: noqa: E501
# fmt: off
"""The options as TypedDicts, so that editors and type checkers know what `**options` takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, TypeAlias, TypedDict

from paceline.options.python_types import Parsed

StrPath: TypeAlias = str | os.PathLike[str]


class HubKeywords(TypedDict, total=False):
    """Options for downloading a model."""
    hf_token: str | None
    """Log in to Hugging Face with this token. If unset, HF_TOKEN is used."""
    offline: bool | None
    """Download nothing, and use only the files that are already cached."""


class LoadKeywords(HubKeywords, total=False):
    """Options for loading a model."""
    rope_scaling: Literal["none", "linear", "yarn"] | None
    """Scale RoPE by this method. If unset, the model's method is used."""
    rope_scale: float | None
    """Extend the context by this factor, through RoPE scaling."""
    rope_freq_base: float | None
    """Set RoPE's base frequency. 0 keeps the model's value."""
    rope_freq_scale: float | None
    """Set RoPE's frequency scale. 0 keeps the model's value."""
    yarn_orig_ctx: int | None
    """Set YaRN's original context size. 0 keeps the model's value."""
    yarn_ext_factor: float | None
    """Set YaRN's extrapolation mix factor. -1 keeps the model's value."""
    yarn_attn_factor: float | None
    """Set YaRN's attention scale. -1 keeps the model's value."""
    yarn_beta_slow: float | None
    """Set YaRN's high correction dimension. -1 keeps the model's value."""
    yarn_beta_fast: float | None
    """Set YaRN's low correction dimension. -1 keeps the model's value."""
    embedding: bool | None
    """Serve embeddings. An embedding model then generates no text."""
    embeddings: bool | None
    """Another name for `embedding`."""
    rerank: bool | None
    """Serve reranking. This is the same as embedding with pooling rank."""
    reranking: bool | None
    """Another name for `rerank`."""
    pooling: Literal["none", "mean", "cls", "last", "rank"] | None
    """Pool the embeddings of an input's tokens in this way. If unset, the model's way is used."""
    embd_normalize: int | None
    """Normalize embeddings by this p-norm. -1 leaves them as they are, and 0 scales them to the range of 16-bit integers."""
    mmproj: StrPath | None
    """Load the multimodal projector, which images and audio need, from this GGUF file."""
    mmproj_url: str | None
    """Download the projector from this URL."""
    mmproj_auto: bool | None
    """Use the projector in the model's repository or folder, if there is one."""
    mmproj_offload: bool | None
    """Run the projector on the GPU if the model runs there."""
    mmproj_use_gpu: bool | None
    """Another name for `mmproj_offload`."""
    image_min_tokens: int | None
    """An image takes at least this many tokens, in models where the number varies."""
    image_max_tokens: int | None
    """An image takes at most this many tokens, in models where the number varies."""
    image_max_pixels: int | None
    """Refuse images with more pixels than this."""
    audio_max_seconds: float | None
    """Refuse audio that is longer than this many seconds."""
    media_cache_mib: int | None
    """Cache this many MiB of encoded images and audio."""
    media_path: str | Path | None
    """Let messages name the files in this folder with file:// URLs."""
    media_allow_urls: bool | None
    """Fetch images and audio from the public http(s) URLs that messages name."""
    media_allow_private_urls: bool | None
    """Also fetch images and audio from private addresses."""
    lora: StrPath | str | Sequence[StrPath] | None
    """Load LoRA adapters from these GGUF files."""
    lora_scaled: StrPath | Mapping[Any, float] | Sequence[StrPath | tuple[StrPath, float] | Mapping[str, Any]] | None
    """Load LoRA adapters with scales of their own, each given as FILE:SCALE."""
    lora_list: StrPath | Mapping[Any, float] | Sequence[StrPath | tuple[StrPath, float] | Mapping[str, Any]] | None
    """Another name for `lora_scaled`."""
    lora_init_without_apply: bool | None
    """Apply the LoRA adapters only to requests that ask for them."""
    control_vector: StrPath | str | Sequence[StrPath] | None
    """Load control vectors from these GGUF files."""
    control_vector_scaled: StrPath | Mapping[Any, float] | Sequence[StrPath | tuple[StrPath, float] | Mapping[str, Any]] | None
    """Load control vectors with scales of their own, each given as FILE:SCALE."""
    control_vector_layer_range: Sequence[int] | None
    """Apply the control vectors from the first of these layers to the second. 0 leaves an end open."""
    chat_template: str | None
    """Replace the model's chat template with this Jinja source, or with a built-in template such as chatml or llama3."""
    chat_template_file: str | Path | None
    """Replace the model's chat template with the one in this file."""
    jinja: bool | None
    """Render the chat template with Jinja. If off, libllama's built-in approximation of it is used."""
    kernels: Literal["auto", "stock", "portable", "neon", "avx2", "avx-vnni", "avx512", "avx512-vnni"] | None
    """Use Paceline's CPU kernels for this instruction set. stock selects llama.cpp's kernels, which are not exact."""
    repack: bool | None
    """Repack the weights for the CPU kernels. If off, the stock kernels run on the weights as they are stored."""
    load_mode: Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"] | None
    """Bring the weights into memory by this method. dio is direct I/O."""
    mmap: bool | None
    """Map the model's file into memory. Off is the same as load_mode none."""
    use_mmap: bool | None
    """Another name for `mmap`."""
    mlock: bool | None
    """Lock the weights in RAM, so that they are never swapped out."""
    use_mlock: bool | None
    """Another name for `mlock`."""
    numa: Literal["distribute", "isolate", "numactl"] | None
    """Place threads on NUMA nodes by this strategy."""
    check_tensors: bool | None
    """Check the weights for invalid values while loading them."""
    override_kv: str | Mapping[str, float | str] | Sequence[str | tuple[str, float | str]] | None
    """Replace entries of the model's metadata, each given as KEY=TYPE:VALUE."""
    warmup: bool | None
    """Run a forward pass while loading, which also repacks the weights."""
    cache_ram: int | None
    """Use this many MiB for checkpoints and for conversations that were evicted from their slots. -1 is no limit, and 0 keeps only checkpoints. If unset, it is a quarter of free memory, up to 8,192."""
    cache_ram_mib: int | None
    """Another name for `cache_ram`."""
    cache_idle_slots: bool | None
    """Save an idle slot's conversation in the prefix cache before evicting it."""
    slot_prompt_similarity: float | None
    """Reuse a short prefix of another conversation only if it is at least this share of the prompt."""
    ctx_checkpoints: int | None
    """Keep at most this many checkpoints for each conversation. Only recurrent and sliding-window models need them."""
    swa_checkpoints: int | None
    """Another name for `ctx_checkpoints`."""
    checkpoint_min_step: int | None
    """Checkpoints in the middle of a prompt are at least this many tokens apart."""
    prompt_cache_dir: str | Path | None
    """Save conversations in this folder, so that later processes can reuse them."""
    prompt_cache_size: int | None
    """The prompt_cache_dir may hold this many MiB. -1 is no limit."""
    kv_unified: bool | None
    """Let all slots share one KV cache. If off, each gets an equal part of the context."""
    kv_unified_per_slot: int | None
    """One request may use at most this many tokens of the context."""
    cache_type_k: Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"] | None
    """Store the KV cache's keys in this type."""
    cache_type_v: Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"] | None
    """Store the KV cache's values in this type."""
    flash_attn: Literal["on", "off", "auto"] | bool | None
    """Use flash attention. Output is not exact without it."""
    swa_full: bool | None
    """Keep tokens in the KV cache after they have left the sliding window."""
    kv_offload: bool | None
    """Keep the KV cache on the GPU."""
    fit: Literal["on", "off"] | bool | None
    """Adjust the unset options so that the model fits in memory, and refuse a model that cannot."""
    fit_target: int | str | Sequence[int] | None
    """Leave this many MiB free on each GPU. Give a number for each, or one for all. If unset, it is 1024."""
    fit_ctx: int | None
    """Fitting may shrink an unset ctx_size down to this many tokens."""
    rpc: str | Sequence[str] | None
    """Use these RPC workers as devices, each given as host:port."""
    device: str | Sequence[str] | None
    """Offload to these devices, given by name. gpu means the GPUs, and cpu or none means no offloading."""
    gpu_layers: int | Literal["auto", "all"] | None
    """Offload this many layers to the GPUs, or all. auto offloads as many as fit."""
    n_gpu_layers: int | Literal["auto", "all"] | None
    """Another name for `gpu_layers`."""
    split_mode: Literal["none", "layer", "row", "tensor"] | None
    """Split the model among several GPUs in this way."""
    tensor_split: float | str | Sequence[float] | None
    """Give the GPUs these shares of the model, such as 3,1."""
    main_gpu: int | None
    """Use the GPU with this index when split_mode is none."""
    cpu_moe: bool | None
    """Keep all the experts of a mixture-of-experts model on the CPU."""
    n_cpu_moe: int | None
    """Keep the experts of the first N layers on the CPU."""
    n_cpu_ffn: int | None
    """Keep the first N dense feed-forward networks on the CPU."""
    override_tensor: str | Sequence[str] | None
    """Place the tensors whose names match a pattern in a buffer type, given as PATTERN=BUFFER."""
    moe_cache_mib: int | None
    """Use this many MiB of GPU memory to cache experts that are kept on the CPU."""
    spec_draft_device: str | Sequence[str] | None
    """Set device for the draft model. If unset, it follows the target model."""
    device_draft: str | Sequence[str] | None
    """Another name for `spec_draft_device`."""
    spec_draft_ngl: int | Literal["auto", "all"] | None
    """Set gpu_layers for the draft model. If unset, it follows the target model."""
    gpu_layers_draft: int | Literal["auto", "all"] | None
    """Another name for `spec_draft_ngl`."""
    n_gpu_layers_draft: int | Literal["auto", "all"] | None
    """Another name for `spec_draft_ngl`."""
    spec_draft_threads: int | None
    """Set threads for the draft model. If unset, it follows the target model."""
    threads_draft: int | None
    """Another name for `spec_draft_threads`."""
    spec_draft_threads_batch: int | None
    """Set threads_batch for the draft model."""
    threads_batch_draft: int | None
    """Another name for `spec_draft_threads_batch`."""
    spec_draft_n_ubatch: int | None
    """Set ubatch_size for the draft model. 0 follows the target model."""
    spec_draft_type_k: Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"] | None
    """Set cache_type_k for the draft model."""
    cache_type_k_draft: Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"] | None
    """Another name for `spec_draft_type_k`."""
    spec_draft_type_v: Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"] | None
    """Set cache_type_v for the draft model."""
    cache_type_v_draft: Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"] | None
    """Another name for `spec_draft_type_v`."""
    spec_draft_cpu_moe: bool | None
    """Keep all the draft model's experts on the CPU. cpu_moe implies this."""
    cpu_moe_draft: bool | None
    """Another name for `spec_draft_cpu_moe`."""
    spec_draft_n_cpu_moe: int | None
    """Set n_cpu_moe for the draft model. If unset, it follows the target model."""
    spec_draft_ncmoe: int | None
    """Another name for `spec_draft_n_cpu_moe`."""
    n_cpu_moe_draft: int | None
    """Another name for `spec_draft_n_cpu_moe`."""
    spec_draft_override_tensor: str | Sequence[str] | None
    """Set override_tensor for the draft model."""
    override_tensor_draft: str | Sequence[str] | None
    """Another name for `spec_draft_override_tensor`."""
    spec_type: str | Sequence[str] | None
    """Use these drafters: auto, none, or some of grammar, lookup, recycle, draft-simple, draft-mtp, draft-eagle3, draft-dflash, draft-dflash2, draft-dspark."""
    spec_draft_model: StrPath | None
    """Draft with this small model or trained draft head."""
    model_draft: StrPath | None
    """Another name for `spec_draft_model`."""
    spec_draft_hf: str | None
    """Load the draft model or head from this repository, given as owner/repo[:QUANT]."""
    hf_repo_draft: str | None
    """Another name for `spec_draft_hf`."""
    spec_draft_n_max: int | None
    """A draft has at most this many tokens. If unset, it is 16, or 3 when spec_adaptive is off."""
    spec_draft_n_min: int | None
    """Discard drafts that have fewer tokens than this."""
    spec_draft_p_min: float | None
    """End a draft where the drafter's confidence falls below this probability."""
    draft_p_min: float | None
    """Another name for `spec_draft_p_min`."""
    spec_draft_ctx_size: int | None
    """The draft model sees at most this many of a request's tokens."""
    spec_adaptive: bool | None
    """Adapt each draft's length to what pays off. If off, drafts have a fixed length, as in llama.cpp."""
    spec_draft_sampling: Literal["probabilistic", "greedy"] | None
    """Sample draft tokens with the request's own samplers and random noise (probabilistic), or take the likeliest (greedy)."""
    spec_replace: Mapping[str, str] | Sequence[tuple[str, str]] | None
    """Replace a text of the target model with the one that a draft model of another vocabulary uses for it."""
    ctx_size: int | None
    """The context size in tokens, which all requests share. 0 is the model's training length. If unset, it is as much of that as fits in memory."""
    batch_size: int | None
    """A step has at most this many tokens. The smaller of this and ubatch_size applies."""
    ubatch_size: int | None
    """A forward pass has at most this many tokens."""
    threads: int | None
    """Compute with this many threads. -1 is one for each performance core."""
    threads_batch: int | None
    """Use this many threads for forward passes of several tokens, as in prefill and draft verification. -1 is the same as threads."""
    parallel: int | None
    """Run this many requests at once, each in a slot of its own. -1 means 4."""
    cont_batching: bool | None
    """Let new requests join the running batch (continuous batching)."""
    hf_repo: str | None
    """Load the model from this Hugging Face repository, given as owner/repo[:QUANT]."""
    hf_file: str | None
    """Take this file from the repository, instead of choosing one by its QUANT."""
    model_url: str | None
    """Download the model from this URL of a GGUF file."""
    shard: str | Path | Sequence[str | Path] | None
    """Load these shards of a split model, which are not in the model's folder."""
    ple: str | Path | Sequence[str | Path] | None
    """Another name for `shard`."""
    alias: str | Sequence[str] | None
    """Report the model under these names."""
    tags: str | Sequence[str] | None
    """Report these labels with the model."""


class _RequestDefaults(TypedDict, Generic[Parsed], total=False):
    """The request options whose names no load option has."""
    diffusion_steps: int | None
    """Unmask the reply in this many steps."""
    diffusion_algorithm: str | int | None
    """Choose which tokens to unmask first by this rule. llama.cpp's numbers, 0 to 4, work too."""
    diffusion_alg_temp: float | None
    """Sample the order of unmasking at this temperature. 0 follows the rule strictly."""
    diffusion_eps: float | None
    """Unmask anywhere in the reply, on a schedule of timesteps that ends at this time."""
    diffusion_block_length: int | None
    """Unmask the reply from left to right, in blocks of this many tokens."""
    diffusion_cfg_scale: float | None
    """Apply classifier-free guidance at this scale, which doubles the forward passes. 0 is off."""
    diffusion_add_gumbel_noise: float | None
    """If this is not 0, sample as LLaDA does: add Gumbel noise to all the logits, and filter none."""
    diffusion_visual: bool | None
    """Stream the whole reply, with its remaining masks, after each step."""
    spm_infill: bool | None
    """Put the suffix of an infill prompt before its prefix."""
    control_vectors: Mapping[int, float] | Sequence[tuple[int, float] | Mapping[str, Any]] | None
    """Apply the loaded control vectors at these scales, given by id. Those that are left out are off."""
    spec_n_max: int | None
    """Replace spec_draft_n_max for this request. 0 turns speculation off."""
    spec_n_min: int | None
    """Replace spec_draft_n_min for this request."""
    spec_p_min: float | None
    """Replace spec_draft_p_min for this request."""
    cache_prompt: bool | None
    """Reuse a cached prefix of the prompt, and cache this conversation."""
    cache_key: str | None
    """Cache the conversation under this name. Requests with the same key run one at a time."""
    cacheKey: str | None
    """Another name for `cache_key`."""
    cache_salt: str | None
    """Share caches only with requests that have the same salt."""
    id_slot: int | None
    """Wait for the slot with this index. -1 takes the best free slot."""
    n_cache_reuse: int | None
    """After an edit to the prompt, reuse unchanged runs of at least this many tokens by KV shifting, which is not exact. 0 is off."""
    cache_reuse: int | None
    """Another name for `n_cache_reuse`."""
    context_shift: bool | None
    """When the context is full, drop old tokens and go on generating."""
    n_keep: int | None
    """A context shift keeps this many tokens at the start. -1 keeps the whole prompt."""
    keep: int | None
    """Another name for `n_keep`."""
    n_discard: int | None
    """A context shift drops this many tokens. 0 drops half of those after n_keep."""
    special: bool | None
    """Show special tokens in the reply's text."""
    logprobs: bool | None
    """Report the log-probability of each generated token."""
    top_logprobs: int | None
    """Also report this many of the likeliest tokens at each position."""
    n_probs: int | None
    """Another name for `top_logprobs`."""
    prompt_logprobs: bool | None
    """Report the log-probabilities of the prompt's tokens. The request then neither reads nor fills the prefix cache."""
    post_sampling_probs: bool | None
    """Report the probabilities after the samplers, instead of the model's own."""
    return_progress: bool | None
    """Stream empty chunks during prefill, to report its progress."""
    chunk_per_token: bool | None
    """Stream a chunk for each token, instead of one for each step."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Pass these variables to the chat template. As a flag, give a JSON object."""
    add_generation_prompt: bool | None
    """Open an assistant turn after the last message. If off, the prompt ends with that message."""
    prefill_assistant: bool | None
    """If the last message is the assistant's, continue it."""
    skip_chat_parsing: bool | None
    """Leave reasoning and tool calls in the reply's text."""
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    """The model may call these tools, given in OpenAI's format or as Python functions."""
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | Callable[..., Any] | None
    """Whether the model may, must not or must call a tool. To require a certain one, name it in OpenAI's format, or give its Python function."""
    parallel_tool_calls: bool | None
    """Allow several tool calls in one reply. If unset, they are allowed where the chat template supports them."""
    reasoning: Literal["on", "off", "auto"] | bool | None
    """Let the model reason before it replies. auto is on if its chat template supports that."""
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] | None
    """Choose where reasoning is returned. none leaves it in the reply's text, deepseek-legacy returns it both there and on its own, and the others only on its own."""
    reasoning_effort: str | None
    """Pass this reasoning effort to the chat template. none turns reasoning off."""
    reasoning_budget: int | None
    """Reasoning may take at most this many tokens. -1 is no limit."""
    reasoning_budget_tokens: int | None
    """Another name for `reasoning_budget`."""
    thinking_budget_tokens: int | None
    """Another name for `reasoning_budget`."""
    reasoning_budget_message: str | None
    """Append this text to reasoning that the budget cuts short."""
    reasoning_preserve: bool | None
    """Ask the chat template to keep the reasoning of earlier turns."""
    json_schema: Mapping[str, Any] | type[Parsed] | None
    """The reply must be JSON that fits this JSON Schema, or in Python this pydantic model."""
    grammar: str | None
    """The reply must fit this grammar, written in GBNF or Lark."""
    regex: str | None
    """The reply must match this regular expression."""
    response_format: Mapping[str, Any] | type[Parsed] | None
    """Ask for JSON as OpenAI's API does, with a type and optionally a schema."""
    grammar_lazy: bool | None
    """Apply the grammar only once the reply contains one of the grammar_triggers."""
    grammar_triggers: Sequence[str | Mapping[str, Any]] | None
    """These start a lazy grammar. Each is a word, or an object with a type and a value."""
    preserved_tokens: Sequence[str] | None
    """Treat these special tokens as their text."""
    temperature: float | None
    """Sample at this temperature. 0 is greedy decoding."""
    temp: float | None
    """Another name for `temperature`."""
    top_k: int | None
    """Keep only the N likeliest tokens. 0 keeps all."""
    top_p: float | None
    """Keep the likeliest tokens until their probabilities add up to this."""
    min_p: float | None
    """Keep the tokens whose probability is at least this share of the highest."""
    typical_p: float | None
    """Keep the most typical tokens until their probabilities add up to this."""
    typical: float | None
    """Another name for `typical_p`."""
    top_n_sigma: float | None
    """Keep the logits within this many standard deviations of the highest. -1 is off."""
    top_nsigma: float | None
    """Another name for `top_n_sigma`."""
    xtc_probability: float | None
    """Apply XTC, which drops the likeliest tokens, with this probability."""
    xtc_threshold: float | None
    """XTC drops the tokens that are at least this likely, except the least likely of them."""
    min_keep: int | None
    """top_p, min_p, typical_p and XTC each keep at least this many tokens."""
    dynatemp_range: float | None
    """Let the temperature follow the entropy, by up to this much either way."""
    dynatemp_exponent: float | None
    """Dynamic temperature raises the normalized entropy to this power."""
    dynatemp_exp: float | None
    """Another name for `dynatemp_exponent`."""
    repeat_penalty: float | None
    """Penalize the logits of recent tokens by this factor. 1 is off."""
    presence_penalty: float | None
    """Subtract this from the logit of each recent token."""
    frequency_penalty: float | None
    """Subtract this from a token's logit for each recent occurrence."""
    repeat_last_n: int | None
    """The penalties count this many tokens of the prompt and reply as recent. -1 is all."""
    dry_multiplier: float | None
    """DRY penalizes a token that extends a repetition by this much. 0 is off."""
    dry_base: float | None
    """DRY's penalty grows by this factor with each further repeated token."""
    dry_allowed_length: int | None
    """DRY does not penalize repetitions that are shorter than this."""
    dry_penalty_last_n: int | None
    """DRY looks for repetitions in this many of the latest tokens. -1 is all."""
    dry_sequence_breakers: Sequence[str] | None
    """DRY matches no repetition across these texts, which may also be one JSON list."""
    dry_sequence_breaker: Sequence[str] | None
    """Another name for `dry_sequence_breakers`."""
    mirostat: int | None
    """Use Mirostat 1 or 2 instead of all the samplers except temperature. 0 is off."""
    mirostat_tau: float | None
    """Mirostat aims at this entropy."""
    mirostat_ent: float | None
    """Another name for `mirostat_tau`."""
    mirostat_eta: float | None
    """Mirostat adapts at this learning rate."""
    mirostat_lr: float | None
    """Another name for `mirostat_eta`."""
    adaptive_target: float | None
    """The adaptive_p sampler aims at tokens of this probability. -1 is off."""
    adaptive_decay: float | None
    """The adaptive_p sampler's moving average decays by this factor with each token."""
    samplers: str | Sequence[str] | None
    """Apply these samplers in order. Give their names between semicolons, or llama.cpp's letters for them."""
    sampler_seq: str | Sequence[str] | None
    """Another name for `samplers`."""
    sampling_seq: str | Sequence[str] | None
    """Another name for `samplers`."""
    seed: int | None
    """Seed the sampler. The same seed gives the same reply, and -1 picks one at random."""
    choice: int | None
    """Generate the alternative reply with this index. Each seed has many."""
    logit_bias: Mapping[Any, float] | Sequence[tuple[int | str, float]] | None
    """Add a bias to the logit of a token id, or of each token of a text. A bias of false bans the token."""
    ignore_eos: bool | None
    """Never sample an end-of-generation token."""
    max_tokens: int | None
    """Generate at most this many tokens. -1 is no limit, and 0 only prefills the prompt."""
    max_completion_tokens: int | None
    """Another name for `max_tokens`."""
    predict: int | None
    """Another name for `max_tokens`."""
    n_predict: int | None
    """Another name for `max_tokens`."""
    stop: str | Sequence[str] | None
    """End the reply before the first of these stop strings."""
    reverse_prompt: str | Sequence[str] | None
    """Another name for `stop`."""
    n_indent: int | None
    """End the reply at a line that is indented by fewer characters than this."""
    t_max_predict_ms: float | None
    """End the reply at the first newline after this many milliseconds. 0 is no limit."""


class RequestKeywords(_RequestDefaults[Parsed], total=False):
    """Options for one request."""
    lora: Mapping[int, float] | Sequence[tuple[int, float] | Mapping[str, Any]] | None
    """Apply the loaded LoRA adapters at these scales, given by id. Those that are left out are off."""
    spec_type: str | Sequence[str] | None
    """Use only these of the loaded drafters. none turns speculation off."""


class LLMKeywords(LoadKeywords, _RequestDefaults, total=False):
    """Load options, and request options that become the defaults."""


class ConvertKeywords(HubKeywords, total=False):
    """Options of `convert`."""
    outtype: str | None
    """Store matrices in this type. auto is bf16 if the checkpoint is, and otherwise f16."""
    vocab_only: bool | None
    """Write only the metadata and the vocabulary, without tensors."""
    split_max_size: int | str | None
    """Split the output into shards with at most this many bytes of tensors, such as 500M or 2G. 0 is no limit."""
    split_max_tensors: int | None
    """Split the output into shards of at most this many tensors. 0 is no limit."""
    force: bool | None
    """Replace the output if it exists."""
    dry_run: bool | None
    """Show each tensor's type and size, and write nothing."""
    base: StrPath | None
    """Convert an adapter for this base model, instead of the one that it names."""
    mmproj: bool | None
    """This is refused: use llama.cpp to convert a projector."""
    mtp: bool | None
    """This is refused: use llama.cpp to convert an MTP head."""
    dspark: bool | None
    """This is refused: use llama.cpp to convert a DSpark head."""
    target_model_dir: str | Path | None
    """This is refused: use llama.cpp to convert a draft head."""


class QuantizeKeywords(HubKeywords, total=False):
    """Options of `quantize`."""
    hf_file: str | None
    """Take this file from the model's repository."""
    imatrix: str | Path | None
    """Use the importance matrix in this file, which may be in either format."""
    include_weights: str | Sequence[str] | None
    """Use the importance matrix only for tensors whose names contain one of these."""
    exclude_weights: str | Sequence[str] | None
    """Do not use the importance matrix for tensors whose names contain one of these."""
    pure: bool | None
    """Give every matrix the same type, instead of the quantization type's usual mixture."""
    allow_requantize: bool | None
    """Accept a model that is already quantized, although quality suffers."""
    leave_output_tensor: bool | None
    """Leave output.weight in the type that it has."""
    output_tensor_type: str | None
    """Store output.weight in this type."""
    token_embedding_type: str | None
    """Store the token embeddings in this type."""
    tensor_type: str | Mapping[str, str] | Sequence[str | tuple[str, str]] | None
    """Store the tensors whose names match a regular expression in a type, given as PATTERN=TYPE."""
    tensor_type_file: str | Path | None
    """Read more tensor_type rules from this file, separated by white space."""
    prune_layers: int | str | Sequence[int] | None
    """Leave out these layers, counted from 0."""
    keep_split: bool | None
    """Write as many shards as the input has."""
    override_kv: str | Mapping[str, float | str] | Sequence[str | tuple[str, float | str]] | None
    """Set entries of the output's metadata, each given as KEY=TYPE:VALUE."""
    force: bool | None
    """Replace the output if it exists."""
    dry_run: bool | None
    """Show each tensor's type and size, and write nothing."""
    threads: int | None
    """Compute with this many threads. -1 is one for each performance core."""
    max_buffer_size: int | None
    """Work on at most this many MiB of a tensor at a time."""


class ImatrixKeywords(LoadKeywords, total=False):
    """Options of `imatrix`, and those for loading its model."""
    output_file: str | Path | None
    """Another name for `output`."""
    force: bool | None
    """Replace the output if it exists."""
    output_format: Literal["gguf", "dat"] | None
    """Write this format. dat is the older one, and is the default for a name that ends in .dat."""
    output_frequency: int | None
    """Until the run ends, write OUTPUT.partial after every N chunks."""
    save_frequency: int | None
    """Also keep a copy, OUTPUT.at_CHUNK, after every N chunks. 0 keeps none."""
    chunk: int | None
    """Skip this many chunks at the start of the text."""
    from_chunk: int | None
    """Another name for `chunk`."""
    chunks: int | None
    """Measure at most this many chunks. -1 is no limit."""
    process_output: bool | None
    """Measure the output matrix too."""
    nextn: bool | None
    """Measure the model's MTP layer too."""
    ppl: bool | None
    """Report the perplexity on the text."""
    parse_special: bool | None
    """Tokenize the text of a special token as that token."""
    in_file: str | Path | Sequence[str | Path] | None
    """Merge these importance matrices into the result."""
    show_statistics: bool | None
    """Show statistics for each tensor. Without a calibration text, nothing is written."""


class TrainingKeywords(HubKeywords, total=False):
    """Options of `finetune`."""
    eval_data: str | Path | None
    """Evaluate on the examples in this file."""
    truncate: bool | None
    """Truncate conversations that are longer than ctx_size, instead of refusing them."""
    chat_template: str | None
    """Replace the model's chat template with this Jinja source or built-in template."""
    chat_template_file: str | Path | None
    """Replace the model's chat template with the one in this file."""
    force: bool | None
    """Replace the output if it exists."""
    checkpoint_dir: str | Path | None
    """Write checkpoints to this folder. If unset, it is OUTPUT.checkpoint."""
    checkpoint_steps: int | None
    """Write a checkpoint after every N steps. 0 writes one only at a pause."""
    device: str | None
    """Train on this torch device. auto is cuda if there is one, and otherwise cpu."""
    dtype: Literal["auto", "float32", "bfloat16"] | None
    """Hold the frozen weights in this type. auto is bfloat16 on a GPU that supports it."""
    gradient_checkpointing: bool | None
    """Recompute activations in the backward pass, to save memory."""
    threads: int | None
    """Compute with this many threads. -1 is one for each performance core."""
    rank: int | None
    """Train an adapter of this rank."""
    lora_rank: int | None
    """Another name for `rank`."""
    alpha: float | None
    """The adapter's output is scaled by alpha / rank."""
    lora_alpha: float | None
    """Another name for `alpha`."""
    target_modules: str | Sequence[str] | None
    """Adapt these matrices, named as in transformers or as in GGUF."""
    epochs: int | None
    """Train for this many passes over the data."""
    batch_size: int | None
    """Each optimizer step uses this many examples."""
    ctx_size: int | None
    """An example has at most this many tokens, up to the model's own limit."""
    val_split: float | None
    """Hold out this share of the data for evaluation, if there is no eval_data."""
    seed: int | None
    """Seed the initial weights, the held-out split and the order of the examples."""
    optimizer: Literal["adamw", "sgd"] | None
    """Train with this optimizer."""
    learning_rate: float | None
    """The learning rate rises to this during warm-up."""
    lr: float | None
    """Another name for `learning_rate`."""
    learning_rate_min: float | None
    """The learning rate decays to this. -1 means 0."""
    lr_min: float | None
    """Another name for `learning_rate_min`."""
    schedule: Literal["cosine", "linear", "constant"] | None
    """The learning rate decays on this schedule."""
    lr_scheduler: Literal["cosine", "linear", "constant"] | None
    """Another name for `schedule`."""
    decay_epochs: float | None
    """The learning rate's decay ends after this many epochs. -1 is all of them."""
    learning_rate_decay_epochs: float | None
    """Another name for `decay_epochs`."""
    warmup_ratio: float | None
    """Warm-up takes this share of the steps."""
    weight_decay: float | None
    """Each step shrinks the adapter's weights by this share, times the learning rate."""
    max_grad_norm: float | None
    """Clip gradients to this norm. 0 is off."""


class WorkerKeywords(TypedDict, total=False):
    """Options of `RpcWorker`."""
    host: str | None
    """Listen on this address."""
    port: int | None
    """Listen on this port. 0 takes a free one."""
    threads: int | None
    """Compute with this many threads. -1 is one for each performance core."""
    device: str | Sequence[str] | None
    """Offer these devices, given by name. If unset, the GPUs are offered, or else the CPU."""
    cache: bool | None
    """Cache large tensors on disk, so that a client sends them only once."""
