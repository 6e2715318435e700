"""How a tool that takes a model's name may reach the hub."""

from paceline.options.base import Options, option


class HubOptions(Options):
    hf_token: str | None = option(
        None, "A Hugging Face token; HF_TOKEN if unset.", "-hft", variable=False, repr=False
    )
    offline: bool = option(False, "Use only what has been downloaded.")
