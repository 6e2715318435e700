"""The wrappers of libllama and the kernels: the only importer of paceline_libs and ctypes.

- Models: `header` reads a GGUF file without loading it, `preflight` tries it in a child process,
  and `model` loads it, with its `vocabulary`, `adapters` and `projector`.
- Forward passes: `context` runs them on a `batch`, and `memory` is its KV cache. `head`,
  `embedding`, `diffusion` and `activations` each have a context for a special purpose.
- Hardware: `host`, `devices`, `threadpool` and `rpc`.
- Loading: `bindings` loads libllama, and `library` initializes it.
- Paceline's own C++: `kernels`, `fused_sampler` and `token_ids`.
"""
