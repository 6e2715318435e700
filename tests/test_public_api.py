"""The public names and commands. Programs depend on them, so none may be removed or renamed."""

import ast
import importlib.metadata
import inspect
import pydoc
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import paceline
from paceline.cli.main import cli
from paceline.options import LoadOptions, RequestOptions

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
    BatchError ClosedError ParseError
"""
COMMANDS = """
    run serve embed rerank bench doctor cache rpc-server
    pull models show rm ps fit convert quantize imatrix finetune
"""


def test_exactly_the_public_names_are_exported():
    assert sorted(paceline.__all__) == sorted(NAMES.split())
    for name in paceline.__all__:
        assert callable(getattr(paceline, name))
        assert name in dir(paceline)
    assert not hasattr(paceline, "quantise")
    assert paceline.__version__ == importlib.metadata.version("paceline")


def test_exactly_the_public_commands_exist():
    assert sorted(cli.commands) == sorted(COMMANDS.split())


@pytest.mark.parametrize("model_class", [paceline.LLM, paceline.AsyncLLM])
def test_help_names_the_options_of_the_class_and_its_methods(model_class):
    def words(target):
        return set(re.findall(r"\w+", pydoc.getdoc(target)))

    assert words(model_class) >= {*LoadOptions.model_fields, *RequestOptions.model_fields}
    assert words(paceline.fit) >= {*LoadOptions.model_fields}
    for name, method in inspect.getmembers(model_class, inspect.isroutine):
        if not name.startswith("_") and "options" in inspect.signature(method).parameters:
            assert words(method) >= {*RequestOptions.model_fields}, name


def test_only_training_and_replicas_import_the_extras():
    program = (
        "import sys, paceline.cli.main, paceline.cluster.replicas; from paceline import *\n"
        "print(sys.modules.keys() & {'torch', 'transformers', 'peft', 'ray', 'matplotlib'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_no_two_classes_share_a_name():
    """So that a name in a traceback, a search or the docs means one thing."""
    names = Counter(
        node.name.lstrip("_")
        for path in Path(paceline.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert names["LLM"] == 1
    assert [name for name, count in names.items() if count > 1] == []
