"""The load options that stretch a model's positions."""

from typing import Literal

from paceline.options.base import INT32_MAX, Options, option


class RopeOptions(Options):
    rope_scaling: Literal["none", "linear", "yarn"] | None = option(
        None, "The kind of RoPE scaling; the model's if unset.", variable="ROPE_SCALING_TYPE"
    )
    rope_scale: float | None = option(None, "Stretch the context by this factor.", ge=1e-6, le=1e6)
    rope_freq_base: float = option(0.0, "RoPE's base frequency; 0 is the model's.", ge=0)
    rope_freq_scale: float = option(0.0, "RoPE's frequency factor; 0 is the model's.", ge=0, le=1e6)
    yarn_orig_ctx: int = option(0, "YaRN's original context; 0 is the model's.", ge=0, le=INT32_MAX)
    yarn_ext_factor: float = option(-1.0, "YaRN's extrapolation mix; -1 is the model's.")
    yarn_attn_factor: float = option(-1.0, "YaRN's attention scale; -1 is the model's.")
    yarn_beta_slow: float = option(-1.0, "YaRN's high correction; -1 is the model's.")
    yarn_beta_fast: float = option(-1.0, "YaRN's low correction; -1 is the model's.")

    @property
    def frequency_scale(self) -> float:
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale
