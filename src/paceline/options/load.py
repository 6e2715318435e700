"""The options of loading a model. Their names are llama-server's flags."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeFloat,
    field_validator,
    model_validator,
)

from paceline.options.adapters import AdapterOptions
from paceline.options.base import CommaSeparated, Name, Names, SwitchAsWord, option
from paceline.options.embedding import EmbeddingOptions
from paceline.options.fit import FitOptions
from paceline.options.media import MediaOptions
from paceline.options.rpc import RpcOptions
from paceline.options.speculation import (
    DRAFTERS,
    FREE_DRAFTERS,
    MAX_DRAFT_TOKENS,
    canonical_drafters,
)

_INT32_MAX = 2**31 - 1
_MAX_THREADS = 512
_MAX_SEQUENCES = 256
_MAX_OVERRIDE_BYTES = 127

CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
LoadMode = Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"]


class MetadataOverride(NamedTuple):
    key: str
    value: bool | int | float | str


def _parse_override(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    booleans = {"true": True, "false": False}
    readers: dict[str, Any] = {"int": int, "float": float, "str": str, "bool": booleans.__getitem__}
    key, _, typed_value = text.partition("=")
    kind, _, value = typed_value.partition(":")
    try:
        return key, readers[kind](value)
    except (KeyError, ValueError):
        raise ValueError("it should be KEY=TYPE:VALUE, with int, float, bool or str") from None


def _pairs(value: Any) -> Any:
    return list(value.items()) if isinstance(value, Mapping) else value


class LoadOptions(AdapterOptions, EmbeddingOptions, FitOptions, MediaOptions, RpcOptions):
    # Where the model comes from
    model: Name | None = option(
        None, "A GGUF file, a Hugging Face folder, or owner/repo[:QUANT].", "-m"
    )
    hf_repo: str | None = option(None, "The model, as owner/repo[:QUANT].", "-hf -hfr")
    hf_file: str | None = option(None, "The file to take from that repository.", "-hff")
    hf_token: str | None = option(
        None, "A Hugging Face token; HF_TOKEN if unset.", "-hft", variable=False, repr=False
    )
    model_url: str | None = option(None, "The model, as the URL of a GGUF file.", "-mu")
    offline: bool = option(False, "Use only what has been downloaded.")
    shard: Annotated[tuple[Path, ...], CommaSeparated] = option(
        (), "Parts of a split model that lie elsewhere.", "--ple"
    )
    alias: Names = option((), "Names for the model.", "-a")
    tags: Names = option((), "Labels for the model.")

    # Sizes
    ctx_size: int | None = option(
        None,
        "Tokens of context, shared by all requests; 0 is the model's. If unset, the model's up to "
        "32,768, halved until it fits in memory.",
        "-c",
        ge=0,
        lt=2**30,
    )
    batch_size: int = option(
        2048, "An upper bound on the tokens in a step.", "-b", variable="BATCH", ge=1, le=2**20
    )
    ubatch_size: int = option(
        512, "The most tokens in one pass.", "-ub", variable="UBATCH", ge=1, le=2**20
    )
    threads: int = option(
        -1, "Threads; -1 is one for each physical core.", "-t", ge=-1, le=_MAX_THREADS
    )
    threads_batch: int = option(
        -1,
        "Threads for passes of several tokens, drafts included; -1 is the same.",
        "-tb",
        variable=False,
        ge=-1,
        le=_MAX_THREADS,
    )
    parallel: int = option(
        -1,
        "Requests that run at once; -1 is 4.",
        "-np",
        variable="N_PARALLEL",
        ge=-1,
        le=_MAX_SEQUENCES,
    )
    cont_batching: bool = option(
        True, "Let requests join those that are running.", "-cb", negations="-nocb"
    )

    # Speculation
    spec_type: Annotated[Names, AfterValidator(canonical_drafters)] = option(
        ("auto",), f"Drafters: auto, none, or a comma list of {', '.join(DRAFTERS)}."
    )
    spec_draft_model: Name | None = option(
        None, "A small model or a trained head, to draft with.", "-md --model-draft"
    )
    spec_draft_hf: str | None = option(
        None,
        "The draft model, as owner/repo[:QUANT].",
        "-hfd -hfrd --hf-repo-draft",
        variable="SPEC_DRAFT_HF_REPO",
    )
    spec_draft_n_max: int | None = option(
        None,
        "The longest draft; if unset 16, or 3 without spec_adaptive.",
        ge=1,
        le=MAX_DRAFT_TOKENS,
    )
    spec_draft_n_min: int = option(0, "Drop drafts shorter than this.", ge=0, le=MAX_DRAFT_TOKENS)
    spec_draft_p_min: float = option(
        0.0, "End a draft where its drafter is less sure than this.", "--draft-p-min", ge=0, le=1
    )
    spec_draft_ctx_size: int = option(
        2048, "How many of a request's tokens the draft model sees.", "-cd", ge=256, le=2**20
    )
    spec_adaptive: bool = option(True, "Draft only as much as pays; if off, draft fixed chains.")
    spec_draft_sampling: Literal["probabilistic", "greedy"] = option(
        "probabilistic", "Whether drafters guess with the request's own noise, or without."
    )
    spec_replace: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)] = option(
        (),
        "A text of the target's, and what a draft model of another vocabulary has for it.",
        variable=False,
    )

    # Where drafters run
    spec_draft_device: Names = option(
        (), "As device; the target's if unset.", "-devd --device-draft", variable=False
    )
    spec_draft_ngl: int | Literal["auto", "all"] | None = option(
        None,
        "As gpu_layers; the target's if unset.",
        "-ngld --gpu-layers-draft --n-gpu-layers-draft",
        variable="N_GPU_LAYERS_DRAFT",
    )
    spec_draft_threads: int | None = option(
        None,
        "As threads; the target's if unset.",
        "-td --threads-draft",
        variable=False,
        ge=-1,
        le=_MAX_THREADS,
    )
    spec_draft_threads_batch: int | None = option(
        None,
        "As threads_batch.",
        "-tbd --threads-batch-draft",
        variable=False,
        ge=-1,
        le=_MAX_THREADS,
    )
    spec_draft_n_ubatch: int = option(0, "As ubatch_size; 0 is the target's.", ge=0, le=2**20)
    spec_draft_type_k: CacheType = option(
        "f16", "As cache_type_k.", "-ctkd --cache-type-k-draft", variable="SPEC_DRAFT_CACHE_TYPE_K"
    )
    spec_draft_type_v: CacheType = option(
        "f16", "As cache_type_v.", "-ctvd --cache-type-v-draft", variable="SPEC_DRAFT_CACHE_TYPE_V"
    )
    spec_draft_cpu_moe: bool = option(
        False, "As cpu_moe, which implies it.", "-cmoed --cpu-moe-draft"
    )
    spec_draft_n_cpu_moe: int | None = option(
        None,
        "As n_cpu_moe; the target's if unset.",
        "-ncmoed --spec-draft-ncmoe --n-cpu-moe-draft",
        ge=0,
        le=4096,
    )
    spec_draft_override_tensor: Names = option(
        (), "As override_tensor.", "-otd --override-tensor-draft", variable=False
    )

    # Kernels and weights
    kernels: Literal[
        "auto", "stock", "portable", "neon", "avx2", "avx-vnni", "avx512", "avx512-vnni"
    ] = option(
        "auto", "Paceline's kernels for an instruction set, or llama.cpp's (stock, not exact)."
    )
    repack: bool = option(True, "If off, use stock kernels without repacking.", negations="-nr")
    load_mode: LoadMode = option("auto", "How to bring the weights into memory.", "-lm")
    mmap: bool = option(True, "If off, load_mode none.", "use_mmap")
    mlock: bool = option(False, "Keep the weights from being swapped out.", "use_mlock")
    numa: Literal["distribute", "isolate", "numactl"] | None = option(
        None, "How to place threads on NUMA nodes."
    )
    check_tensors: bool = option(False, "Check the weights for invalid values.", variable=False)
    override_kv: Annotated[
        tuple[Annotated[MetadataOverride, BeforeValidator(_parse_override)], ...],
        CommaSeparated,
        BeforeValidator(_pairs),
    ] = option((), "Replace metadata: KEY=TYPE:VALUE.", variable=False)
    warmup: bool = option(True, "Run a pass at load, which repacks the weights.", variable=False)

    # The KV cache
    kv_unified: bool = option(
        True, "If off, each request gets an equal part of the context.", "-kvu", negations="-no-kvu"
    )
    kv_unified_per_slot: int | None = option(
        None, "The most context that one request may take.", ge=2, lt=2**22
    )
    cache_type_k: CacheType = option("f16", "The type of cached keys.", "-ctk")
    cache_type_v: CacheType = option("f16", "The type of cached values.", "-ctv")
    flash_attn: Annotated[Literal["on", "off", "auto"], SwitchAsWord] = option(
        "auto", "Fused attention, which exactness needs.", "-fa"
    )
    swa_full: bool = option(False, "Keep cells that have left a sliding window.")
    kv_offload: bool = option(True, "Keep the cache on the GPU.", "-kvo", negations="-nkvo")

    # Conversations
    cache_ram: int | None = option(
        None,
        "MiB for checkpoints and for conversations that have left their slots; -1 is no limit, and "
        "0 keeps only checkpoints. If unset, a quarter of free memory, up to 8,192.",
        "-cram --cache-ram-mib",
        ge=-1,
        le=2**20,
    )
    cache_idle_slots: bool = option(
        True, "Store an idle slot's conversation before its cells go to another."
    )
    slot_prompt_similarity: float = option(
        0.1,
        "The least share of a short prompt that is worth taking from another conversation.",
        "-sps",
        variable=False,
        ge=0,
        le=1,
    )
    ctx_checkpoints: int = option(
        32,
        "The most checkpoints that a conversation keeps of recurrent state or a sliding window.",
        "-ctxcp --swa-checkpoints",
        ge=0,
        le=1024,
    )
    checkpoint_min_step: int = option(
        1024,
        "The fewest tokens between checkpoints in the middle of a prompt.",
        "-cms",
        variable="CHECKPOINT_MIN_SPACING_NT",
        ge=0,
    )
    prompt_cache_dir: Path | None = option(
        None, "A folder in which conversations outlive the process."
    )
    prompt_cache_size: int = option(10240, "MiB that it may hold; -1 is no limit.", ge=-1)

    # RoPE
    rope_scaling: Literal["none", "linear", "yarn"] | None = option(
        None, "The kind of RoPE scaling; the model's if unset.", variable="ROPE_SCALING_TYPE"
    )
    rope_scale: float | None = option(None, "Stretch the context by this factor.", ge=1e-6, le=1e6)
    rope_freq_base: float = option(0.0, "RoPE's base frequency; 0 is the model's.", ge=0)
    rope_freq_scale: float = option(0.0, "RoPE's frequency factor; 0 is the model's.", ge=0, le=1e6)
    yarn_orig_ctx: int = option(
        0, "YaRN's original context; 0 is the model's.", ge=0, le=_INT32_MAX
    )
    yarn_ext_factor: float = option(-1.0, "YaRN's extrapolation mix; -1 is the model's.")
    yarn_attn_factor: float = option(-1.0, "YaRN's attention scale; -1 is the model's.")
    yarn_beta_slow: float = option(-1.0, "YaRN's high correction; -1 is the model's.")
    yarn_beta_fast: float = option(-1.0, "YaRN's low correction; -1 is the model's.")

    # Devices
    device: Names = option((), "Devices to offload to, by name; or gpu, or cpu (none).", "-dev")
    gpu_layers: int | Literal["auto", "all"] = option(
        "auto",
        "Layers to offload: a number, or all.",
        "-ngl --n-gpu-layers",
        variable="N_GPU_LAYERS",
    )
    split_mode: Literal["none", "layer", "row", "tensor"] = option(
        "layer", "How to divide the model among GPUs.", "-sm"
    )
    tensor_split: Annotated[tuple[NonNegativeFloat, ...], CommaSeparated] = option(
        (), "Each GPU's share, as in 3,1.", "-ts"
    )
    main_gpu: int = option(0, "The GPU to use with split_mode none.", "-mg", ge=0, le=_INT32_MAX)
    cpu_moe: bool = option(False, "Keep all experts on the CPU.", "-cmoe")
    n_cpu_moe: int = option(
        0, "Keep the first N layers' experts on the CPU.", "-ncmoe", ge=0, le=4096
    )
    n_cpu_ffn: int = option(0, "Keep the first N dense FFNs on the CPU.", "-ncffn", ge=0, le=4096)
    override_tensor: Names = option((), "Place tensors by name: PATTERN=BUFFER.", "-ot")
    moe_cache_mib: int = option(0, "GPU memory for experts kept on the CPU.", ge=0, le=_INT32_MAX)

    # Chat
    chat_template: str | None = option(
        None, "Jinja source to replace the model's, or a name such as chatml or llama3."
    )
    chat_template_file: Path | None = option(None, "A file with that source.")
    jinja: bool = option(True, "If off, use libllama's built-in likeness of the template.")

    @field_validator("spec_type")
    @classmethod
    def _known_drafters(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name == "draft-lilicorr":
                raise ValueError(f"{name} is not supported; use {', '.join(DRAFTERS)} or auto")
            if name not in ("auto", "none", *DRAFTERS):
                raise ValueError(f"it should be auto, none, or some of {', '.join(DRAFTERS)}")
        if "none" in names and len(names) > 1:
            raise ValueError("none cannot be combined with a drafter")
        return names

    @field_validator("tensor_split", mode="before")
    @classmethod
    def _slashes_too(cls, shares: Any) -> Any:
        listed = shares if isinstance(shares, list | tuple) else [shares]
        return [each.replace("/", ",") if isinstance(each, str) else each for each in listed]

    @field_validator("spec_replace")
    @classmethod
    def _texts_to_replace(cls, pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        if not all(target for target, _ in pairs):
            raise ValueError("the target's text should not be empty")
        return pairs

    @field_validator("override_kv")
    @classmethod
    def _overrides_fit(
        cls, overrides: tuple[MetadataOverride, ...]
    ) -> tuple[MetadataOverride, ...]:
        for key, value in overrides:
            if not key or max(len(key.encode()), len(str(value).encode())) > _MAX_OVERRIDE_BYTES:
                raise ValueError(f"a key or value should have 1 to {_MAX_OVERRIDE_BYTES} bytes")
        return overrides

    @field_validator("override_tensor", "spec_draft_override_tensor")
    @classmethod
    def _patterns_compile(cls, overrides: tuple[str, ...]) -> tuple[str, ...]:
        for override in overrides:
            pattern, _, buffer = override.rpartition("=")
            if not pattern or not buffer:
                raise ValueError("it should be PATTERN=BUFFER")
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"the pattern does not compile ({error})") from None
        return overrides

    @field_validator("prompt_cache_dir", mode="before")
    @classmethod
    def _named(cls, folder: Any) -> Any:
        if folder == "":
            raise ValueError("it should name a folder")
        return folder

    @field_validator("parallel")
    @classmethod
    def _some_requests(cls, parallel: int) -> int:
        if parallel == 0:
            raise ValueError("it should be at least 1, or -1")
        return parallel

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if sum(name is not None for name in (self.model, self.hf_repo, self.model_url)) != 1:
            raise ValueError("Name the model in exactly one of model, hf_repo and model_url")
        if self.spec_draft_model is not None and self.spec_draft_hf is not None:
            raise ValueError("Name the draft model in spec_draft_model or spec_draft_hf, not both")
        for name in set(self.spec_type) - {"auto", "none", "draft-mtp", *FREE_DRAFTERS}:
            if self.draft_source is None:
                raise ValueError(f"The drafter {name} needs a spec_draft_model")
        if 0 < self.spec_draft_n_ubatch < 2 * self.slots:
            raise ValueError(
                "There is no room for a draft token: spec_draft_n_ubatch must be at least twice "
                f"parallel ({self.slots})"
            )
        if self.spec_draft_n_min > self.draft_tokens:
            raise ValueError(f"spec_draft_n_min is above spec_draft_n_max ({self.draft_tokens})")
        if self.parallel > self.step_tokens:
            raise ValueError("parallel may not exceed batch_size or ubatch_size")
        if self.chat_template is not None and self.chat_template_file is not None:
            raise ValueError("Give chat_template or chat_template_file, not both")
        if not self.repack and self.kernels not in ("auto", "stock"):
            raise ValueError(f"The {self.kernels} kernels need repack")
        if self.load_mode != "auto" and (self.mlock or not self.mmap):
            raise ValueError("Give either load_mode or mmap and mlock")
        return self

    @property
    def source(self) -> str:
        return self.model or self.hf_repo or self.model_url or ""

    @property
    def draft_source(self) -> str | None:
        return self.spec_draft_hf if self.spec_draft_model is None else self.spec_draft_model

    @property
    def draft_tokens(self) -> int:
        return self.spec_draft_n_max or (16 if self.spec_adaptive else 3)

    @property
    def step_tokens(self) -> int:
        return min(self.batch_size, self.ubatch_size)

    @property
    def slots(self) -> int:
        return self.parallel if self.parallel > 0 else min(4, self.step_tokens)

    @property
    def is_unified(self) -> bool:
        return self.kv_unified or self.slots == 1

    @property
    def frequency_scale(self) -> float:
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale

    @property
    def weight_loading(self) -> LoadMode:
        """`load_mode`, with `mmap` and `mlock` folded in."""
        if self.mlock:
            return "mmap+mlock" if self.mmap else "mlock"
        return self.load_mode if self.mmap else "none"
