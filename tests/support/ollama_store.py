"""Writes models into a store that is laid out as Ollama's."""

import hashlib
import json
import os
from pathlib import Path


def add_to_ollama(manifest, **layers):
    """Add a model, such as "registry.ollama.ai/library/tiny/8b", and return its layers' blobs."""
    store, blobs, listed = Path(os.environ["OLLAMA_MODELS"]), {}, []
    for kind, content in layers.items():
        data = content.read_bytes() if isinstance(content, Path) else content.encode()
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = store / "blobs" / f"sha256-{digest}"
        blobs[kind].parent.mkdir(parents=True, exist_ok=True)
        blobs[kind].write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    path = store / "manifests" / manifest
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return blobs
