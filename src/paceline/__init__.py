"""Paceline runs GGUF language models, with speculative decoding that never changes the output."""

import importlib
from typing import TYPE_CHECKING

from paceline.api.async_llm import AsyncLLM
from paceline.api.conversations import SlotFile
from paceline.api.infill import Infill
from paceline.api.info import ModelInfo
from paceline.api.llm import LLM
from paceline.api.streams import AsyncStream, Stream
from paceline.caching.folder import CachedConversation, clear_conversations, list_conversations
from paceline.chat import Message
from paceline.cluster.worker import RpcWorker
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
    WorkerError,
)
from paceline.media.medium import Audio, Image
from paceline.models import CachedModel, list_models, pull
from paceline.native.adapters import Adapter
from paceline.native.devices import Device, list_devices
from paceline.sampling.logprobs import TokenLogprob
from paceline.toolbox.fitting import DeviceMemory, Fit, fit
from paceline.version import __version__ as __version__

if TYPE_CHECKING:
    from paceline.toolbox.converting import convert
    from paceline.toolbox.importance import ImatrixResult, imatrix
    from paceline.toolbox.quantizing import quantize
    from paceline.toolbox.written import WrittenModel
    from paceline.training import (
        FinetuneJob,
        FinetuneProgress,
        FinetuneResult,
        clear_checkpoint,
        finetune,
    )
else:
    # They bring libraries that running a model does not need, and should not wait for.
    _ON_FIRST_USE = {
        "FinetuneJob": "training",
        "FinetuneProgress": "training",
        "FinetuneResult": "training",
        "ImatrixResult": "toolbox.importance",
        "WrittenModel": "toolbox.written",
        "clear_checkpoint": "training",
        "convert": "toolbox.converting",
        "finetune": "training",
        "imatrix": "toolbox.importance",
        "quantize": "toolbox.quantizing",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"paceline.{_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_ON_FIRST_USE]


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
    "FinetuneJob",
    "FinetuneProgress",
    "FinetuneResult",
    "Fit",
    "GenerationError",
    "Guess",
    "HiddenStates",
    "Image",
    "ImatrixResult",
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
    "RpcWorker",
    "SlotFile",
    "Stats",
    "Stream",
    "Timing",
    "TokenLogprob",
    "ToolCall",
    "Verdict",
    "WorkerError",
    "WrittenModel",
    "clear_checkpoint",
    "clear_conversations",
    "convert",
    "finetune",
    "fit",
    "imatrix",
    "list_conversations",
    "list_devices",
    "list_models",
    "pull",
    "quantize",
]
