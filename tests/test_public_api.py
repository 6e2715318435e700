"""Programs are written against these, so none may go or change."""

import importlib.metadata
import subprocess
import sys

import paceline
from paceline.cli.main import cli

NAMES = """
    LLM AsyncLLM Stream AsyncStream Message Image Audio Infill
    Reply Chunk Stats Timing Acceptance Metrics TokenLogprob ToolCall Canvas Ranked
    ModelInfo Adapter Device list_devices CachedModel list_models pull
    SlotFile CachedConversation list_conversations clear_conversations
    Drafter Draft DraftRequest Guess Verdict HiddenStates
    fit Fit DeviceMemory convert quantize WrittenModel imatrix ImatrixResult RpcWorker
    finetune FinetuneJob FinetuneProgress FinetuneResult clear_checkpoint
    PacelineError OptionError PromptError PromptTooLongError ModelError ModelNotFoundError
    DownloadError DrafterError CacheError ResourceError WorkerError GenerationError DeadEndError
    BatchError ClosedError
"""
COMMANDS = """
    run serve embed rerank bench cache rpc-server
    pull models fit convert quantize imatrix finetune
"""


def test_the_public_names():
    assert sorted(paceline.__all__) == sorted(NAMES.split())
    for name in paceline.__all__:
        assert callable(getattr(paceline, name))
        assert name in dir(paceline)
    assert not hasattr(paceline, "quantise")
    assert paceline.__version__ == importlib.metadata.version("paceline")


def test_the_commands():
    assert sorted(cli.commands) == sorted(COMMANDS.split())


def test_only_training_and_replicas_import_the_extras():
    program = (
        "import sys, paceline.cli.main, paceline.cluster.replicas; from paceline import *\n"
        "print(sys.modules.keys() & {'torch', 'transformers', 'peft', 'ray', 'matplotlib'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
