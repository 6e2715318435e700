"""The load options of images and audio."""

from typing import Self

from pydantic import model_validator

from paceline.options.base import Folder, Name, Options, option


class MediaOptions(Options):
    mmproj: Name | None = option(None, "The projector's GGUF file, for images or audio.", "-mm")
    mmproj_url: str | None = option(None, "The projector, as a URL.", "-mmu")
    mmproj_auto: bool = option(
        True, "Use the projector of a model's repository or folder.", negations="--no-mmproj"
    )
    mmproj_offload: bool = option(True, "Run it on the GPU, if the model does.", "mmproj_use_gpu")
    image_min_tokens: int | None = option(
        None, "The fewest tokens for an image, where sizes vary.", ge=1, le=2**16
    )
    image_max_tokens: int | None = option(None, "The most tokens for one.", ge=1, le=2**16)
    image_max_pixels: int = option(64_000_000, "Refuse larger images.", ge=1, le=2**29)
    audio_max_seconds: float = option(1800, "Refuse longer audio.", gt=0, le=36_000)
    media_cache_mib: int = option(256, "MiB for encoded images and audio.", ge=0, le=2**20)
    media_path: Folder | None = option(
        None, "A folder whose files messages may name with file://.", variable=False
    )
    media_allow_urls: bool = option(False, "Fetch the public http(s) URLs that messages name.")
    media_allow_private_urls: bool = option(False, "Fetch from private addresses too.")

    @model_validator(mode="after")
    def _media_agree(self) -> Self:
        if self.mmproj is not None and self.mmproj_url is not None:
            raise ValueError("Name the projector in mmproj or mmproj_url, not both")
        if (self.image_min_tokens or 0) > (self.image_max_tokens or 2**16):
            raise ValueError("image_min_tokens is above image_max_tokens")
        return self
