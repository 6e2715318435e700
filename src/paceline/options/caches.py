"""The load options of the KV cache, and of the conversations that are kept."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from paceline.options.base import Options, PlainPath, SwitchAsWord, option

CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]


class CacheOptions(Options):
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
    prompt_cache_dir: PlainPath | None = option(
        None, "A folder in which conversations outlive the process."
    )
    prompt_cache_size: int = option(10240, "MiB that it may hold; -1 is no limit.", ge=-1)

    @field_validator("prompt_cache_dir", mode="before")
    @classmethod
    def _named(cls, folder: Any) -> Any:
        if folder == "":
            raise ValueError("it should name a folder")
        return folder
