"""Loading a GGUF model, and noticing if its files change while it is in use."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from paceline.errors import ModelError
from paceline.model_files import refusal_hint
from paceline.native.adapters import Adapters
from paceline.native.arrays import FloatArray
from paceline.native.header import ModelFiles
from paceline.native.kernels import Kernels, kernel_library
from paceline.native.library import bind, llama
from paceline.native.log import capture_log
from paceline.native.params import ModelParams
from paceline.native.vocabulary import Vocabulary, read_chat_template, read_metadata
from paceline.options import LoadOptions

_NUMA_STRATEGIES = {"distribute": 1, "isolate": 2, "numactl": 3}
_PROCESS_MAPS = Path("/proc/self/maps")  # only Linux has it

# llama_model_get_tok_embd, which libllama exports only under its C++ name.
_copy_embeddings = bind(
    "_Z24llama_model_get_tok_embdPK11llama_modelPf", ctypes.c_uint32, *[ctypes.c_void_p] * 2
)


@cache
def _init_numa(strategy: str) -> None:
    llama.llama_numa_init(_NUMA_STRATEGIES[strategy])


class Model:
    """A loaded `llama_model`: weights, vocabulary and metadata. Close its contexts before it.

    - `kernels` is the name of an instruction set, or "stock" for ggml's own kernels.
    - `simulate` reads no weights and allocates nothing, to find out what a real load would need.
    - `coarse` rounds Q8_0 weights to Q5_0, which is only for draft models.
    - `mtp` loads the MTP layers too.
    - `target` is the model that a draft head drafts for. The head uses some of its tensors, and so
      shares its repacked weights.
    """

    def __init__(
        self,
        files: ModelFiles,
        options: LoadOptions,
        kernels: str,
        *,
        simulate: bool = False,
        coarse: bool = False,
        mtp: bool = False,
        target: "Model | None" = None,
    ) -> None:
        if options.numa:
            _init_numa(options.numa)
        self._params = ModelParams(
            options, stock_repacking=kernels == "stock" and options.repack, simulate=simulate
        )
        self._params.struct.load_mtp = mtp
        self.files = files
        self.has_mtp_weights = mtp
        self.open_files = OpenFiles(files.paths)
        self.is_mapped = not simulate and options.weight_loading in ("auto", "mmap", "mmap+mlock")
        """Whether the weights are memory-mapped, so that forward passes read the files."""
        paths = (ctypes.c_char_p * len(files.paths))(*map(os.fsencode, files.paths))
        with capture_log() as log:
            self.handle = llama.llama_model_load_from_splits(paths, len(paths), self._params.struct)
        if not self.handle:
            self.open_files.close()
            hint = refusal_hint(files.paths[0], " ".join(log.errors))
            raise ModelError(f"Cannot load {files.paths[0]}: {log.reason}.{hint}")

        try:
            self.adapters = Adapters(self.handle, options)
        except BaseException:
            llama.llama_model_free(self.handle)
            self.open_files.close()
            raise
        if self.is_mapped:
            self.open_files.guard_mappings()
        self.kernels_name = kernels
        self._owns_kernels = not (kernels == "stock" or simulate or target)
        self.kernels: Kernels | None = target.kernels if target else None
        if self._owns_kernels:
            self.kernels = Kernels(kernels, coarse=coarse)
        self.on_gpu = bool(self._params.gpus)
        self.on_worker = any(gpu.is_remote for gpu in self._params.gpus)
        self.vocabulary = Vocabulary.of(self.handle)
        self.parameters: int = llama.llama_model_n_params(self.handle)
        self.width: int = llama.llama_model_n_embd(self.handle)
        self.output_width: int = llama.llama_model_n_embd_out(self.handle)
        self.layers: int = llama.llama_model_n_layer(self.handle)
        self.mtp_layers: int = llama.llama_model_n_layer_nextn(self.handle)
        self.training_context: int = llama.llama_model_n_ctx_train(self.handle)
        self.sliding_window: int = llama.llama_model_n_swa(self.handle)
        self.has_encoder: bool = llama.llama_model_has_encoder(self.handle) and not files.is_head
        is_hybrid = llama.llama_model_is_hybrid(self.handle)
        self.has_recurrent_state: bool = is_hybrid or llama.llama_model_is_recurrent(self.handle)

    @property
    def supports_only_one_sequence(self) -> bool:
        """Whether a context of this model can hold only one sequence.

        An encoder-decoder context keeps one encoded input, and T5 aborts with a unified KV cache.
        libllama's PLaMo 2 graph writes one sequence's state over another's.
        """
        return self.has_encoder or self.files.architecture == "plamo2"

    @property
    def has_indexer(self) -> bool:
        """Whether the model uses sparse attention, whose KV cache cannot be shared."""
        return self.metadata(f"{self.files.architecture}.attention.indexer.head_count") is not None

    @property
    def always_returns_all_logits(self) -> bool:
        """Whether libllama returns logits even for tokens that ask for none, as for CogVLM."""
        return self.files.architecture == "cogvlm"

    @property
    def decoder_start(self) -> int:
        """The token that an encoder-decoder model's decoder starts from."""
        token: int = llama.llama_model_decoder_start_token(self.handle)
        return token if 0 <= token < self.vocabulary.size else self.vocabulary.bos or 0

    def chat_template(self, name: str | None = None) -> str | None:
        """Return the model's chat template called `name`, or its default one for None."""
        return read_chat_template(self.handle, name)

    @property
    def target_layers(self) -> tuple[int, ...]:
        """For a draft head, the layers of the target model whose inputs it reads."""
        layers = llama.llama_model_target_layer_ids(self.handle)
        return tuple(layers[i] for i in range(llama.llama_model_target_layer_ids_n(self.handle)))

    def embedding_matrix(self) -> FloatArray:
        """Return a float32 copy of the token embeddings, with the shape [vocabulary, width]."""
        if self.is_mapped:
            self.open_files.check()
        values = np.empty(_copy_embeddings(self.handle, None), np.float32)
        _copy_embeddings(self.handle, values.ctypes.data)
        return values.reshape(self.vocabulary.size, -1)

    def metadata(self, key: str) -> str | None:
        """Return the GGUF metadata at `key` as text of up to 255 bytes, or None if missing."""
        return read_metadata(self.handle, key)

    def close(self) -> None:
        self.open_files.close()
        if self.kernels and self._owns_kernels:
            self.kernels.close()
        if self.handle:
            llama.llama_model_free(self.handle)
        self.handle = None
        self._params.close()


class OpenFiles:
    """Keeps a model's files open, to detect writes to them. Create it before loading the model.

    Renaming or replacing a file does no harm, since the open file stays the same.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        try:
            self.files = [path.open("rb") for path in paths]
        except OSError as error:
            raise ModelError(f"Cannot load {error.filename}: {error.strerror}.") from error
        self._versions = list(map(_file_version, self.files))
        self._earlier_mappings = self._find_mappings()
        self._read_has_failed = ctypes.c_bool()

    def guard_mappings(self) -> None:
        """Catch a SIGBUS in the memory-mapped weights, for the method `check` to report."""
        guard = kernel_library().c.paceline_guard_mapping
        for begin, end in self._find_mappings() - self._earlier_mappings:
            guard(begin, end - begin, ctypes.byref(self._read_has_failed))

    def check(self) -> None:
        """Raise a `ModelError` if a model file was changed or unreadable since it was loaded."""
        for file, version in zip(self.files, self._versions, strict=True):
            if _file_version(file) != version:
                raise ModelError(f"{file.name} was changed while it was in use; load it again.")
        if self._read_has_failed:
            raise ModelError(f"{self.files[0].name} could not be read; load it again.")

    def close(self) -> None:
        """Stop catching SIGBUS and close the files. Call this before libllama unmaps them."""
        kernel_library().c.paceline_release_mappings(ctypes.byref(self._read_has_failed))
        for file in self.files:
            file.close()

    def _find_mappings(self) -> set[tuple[int, int]]:
        """Return the address ranges at which this process has the files mapped."""
        inodes = {os.fstat(file.fileno()).st_ino for file in self.files}
        ranges = set()
        for line in _PROCESS_MAPS.read_bytes().splitlines() if _PROCESS_MAPS.exists() else ():
            addresses, _, _, _, inode, *_ = line.split()
            if int(inode) in inodes:
                begin, end = addresses.split(b"-")
                ranges.add((int(begin, 16), int(end, 16)))
        return ranges


def _file_version(file: BinaryIO) -> tuple[int, int]:
    """Return a file's size and mtime. The ctime is left out, since a rename changes it too."""
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns
