"""What config.json and generation_config.json say about a model."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, ValidationError

from paceline.errors import ModelError

# The class name in transformers, and the architecture's name in GGUF.
_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "LLaMAForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# Dynamic scaling changes nothing within the trained context.
_COMMON_ROPE_TYPES = {"default", "dynamic", "linear", "yarn"}
_QWEN3_HEAD_DIM = 128

_Schema = TypeVar("_Schema", bound=BaseModel)
_Count = Annotated[int, Field(gt=0, lt=2**31)]


class UnsupportedError(Exception):
    """A sound model that this converter does not cover. The message is a clause about "it"."""


class Rope(BaseModel):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: _Count | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: float | None = Field(
        None, validation_alias=AliasChoices("attention_factor", "attn_factor")
    )
    extrapolation_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None


class Config(BaseModel):
    architecture: str
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    max_position_embeddings: _Count
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool | None = None
    rope: Rope

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        if self.architecture == "qwen3":
            return self.head_dim or _QWEN3_HEAD_DIM
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def unscaled_context(self) -> int:
        return self.rope.original_max_position_embeddings or self.max_position_embeddings


class SamplingDefaults(BaseModel):
    """Fields are named as the keys under `general.sampling`."""

    temp: float | None = Field(None, validation_alias="temperature")
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = None
    min_p: float | None = None
    penalty_repeat: float | None = Field(None, validation_alias="repetition_penalty")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object.")
    return value


def validate(schema: type[_Schema], fields: object, path: Path) -> _Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise ModelError(f"{path} has no valid {field}: {first['msg'].lower()}.") from error


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    fields = read_json(path)
    architecture = _architecture(fields)
    # transformers 5 moved the base and the scaling into one object.
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    if isinstance(rope, dict) and fields.get("rope_theta"):
        rope = {"rope_theta": fields["rope_theta"]} | rope
    config = validate(Config, fields | {"architecture": architecture, "rope": rope}, path)
    rope_type = config.rope.rope_type
    if rope_type not in _COMMON_ROPE_TYPES and (architecture, rope_type) != ("llama", "llama3"):
        raise UnsupportedError(f"it uses {rope_type} rope scaling")
    return config


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    path = folder / "generation_config.json"
    return validate(SamplingDefaults, read_json(path), path)


def _architecture(fields: dict[str, Any]) -> str:
    classes = fields.get("architectures")
    name = str(classes[0]) if classes and isinstance(classes, list) else "not stated"
    if name not in _ARCHITECTURES:
        raise UnsupportedError(
            f"its architecture is {name}, and only Llama, SmolLM2, Qwen2 and Qwen3 are converted"
        )
    if fields.get("quantization_config"):
        raise UnsupportedError("its weights are already quantized for another runtime")
    if "draft_vocab_size" in fields:
        raise UnsupportedError("it is an EAGLE draft head")
    if (activation := fields.get("hidden_act", "silu")) != "silu":
        raise UnsupportedError(f"it uses the {activation} activation")
    return _ARCHITECTURES[name]
