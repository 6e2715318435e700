"""Paceline runs GGUF language models, with speculative decoding that never changes the output."""

from paceline.api.async_llm import AsyncLLM
from paceline.api.conversations import SlotFile
from paceline.api.infill import Infill
from paceline.api.info import ModelInfo
from paceline.api.llm import LLM
from paceline.api.streams import AsyncStream, Stream
from paceline.caching.folder import CachedConversation, clear_conversations, list_conversations
from paceline.chat import Message
from paceline.drafting.protocol import Draft, Drafter, DraftRequest, Guess, HiddenStates, Verdict
from paceline.embedding.ranking import Ranked
from paceline.engine.results import (
    Acceptance,
    Canvas,
    Chunk,
    Metrics,
    Reply,
    Stats,
    Timing,
    ToolCall,
)
from paceline.errors import (
    BatchError,
    CacheError,
    ClosedError,
    DeadEndError,
    DownloadError,
    DrafterError,
    GenerationError,
    ModelError,
    ModelNotFoundError,
    OptionError,
    PacelineError,
    PromptError,
    PromptTooLongError,
    ResourceError,
)
from paceline.media.medium import Audio, Image
from paceline.models import CachedModel, list_models, pull
from paceline.native.adapters import Adapter
from paceline.native.devices import Device, list_devices
from paceline.sampling.logprobs import TokenLogprob
from paceline.toolbox.fitting import DeviceMemory, Fit, fit

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Acceptance",
    "Adapter",
    "AsyncLLM",
    "AsyncStream",
    "Audio",
    "BatchError",
    "CacheError",
    "CachedConversation",
    "CachedModel",
    "Canvas",
    "Chunk",
    "ClosedError",
    "DeadEndError",
    "Device",
    "DeviceMemory",
    "DownloadError",
    "Draft",
    "DraftRequest",
    "Drafter",
    "DrafterError",
    "Fit",
    "GenerationError",
    "Guess",
    "HiddenStates",
    "Image",
    "Infill",
    "Message",
    "Metrics",
    "ModelError",
    "ModelInfo",
    "ModelNotFoundError",
    "OptionError",
    "PacelineError",
    "PromptError",
    "PromptTooLongError",
    "Ranked",
    "Reply",
    "ResourceError",
    "SlotFile",
    "Stats",
    "Stream",
    "Timing",
    "TokenLogprob",
    "ToolCall",
    "Verdict",
    "clear_conversations",
    "fit",
    "list_conversations",
    "list_devices",
    "list_models",
    "pull",
]
