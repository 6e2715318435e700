"""From a file's bytes to what a projector takes. The decoders' libraries load on first use."""

from paceline.media.audio import decode_audio
from paceline.media.images import decode_image, scale_image

__all__ = ["decode_audio", "decode_image", "scale_image"]
