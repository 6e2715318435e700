"""Whether each kind of head drafts as it does in llama-server, on the tests' tiny files.

    .venv/bin/python -m benchmarks.head_parity [--record]

`--record` writes llama-server's counts to the file that the tests compare with.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.llama_server import Server

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.heads import DRAFT_TOKENS, PAIRS, PROMPTS, RECORDED, TOKENS, VARIANTS, Pair, counts
from support.tiny_models import write_model


def peer_counts(pair: Pair, target: Path, head: Path | None) -> list[list[int]]:
    # Its checkpoints of a hybrid model change a few of EAGLE-3's drafts, so they are off.
    flags = f"--spec-type {pair.drafter} --spec-draft-n-max {DRAFT_TOKENS} -np 1 -ctxcp 0".split()
    found = []
    for prompt in PROMPTS:
        # A server for each, since its MTP head begins with a row that the last request left.
        with closing(Server(target, flags + ["-md", str(head)] * bool(head), 1, 2048)) as peer:
            body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0}
            response = httpx2.post(f"{peer.url}/completion", json=body).raise_for_status()
        timings = response.json()["timings"]
        found.append([timings["draft_n"], timings["draft_n_accepted"]])
    return found


def main() -> None:
    theirs = {}
    with tempfile.TemporaryDirectory() as folder:

        def write(kind: str, **options: Any) -> Path:
            return write_model(Path(folder, f"{kind}.gguf"), kind, **options)

        for name, pair in (PAIRS | VARIANTS).items():
            ours, theirs[name] = counts(pair, write), peer_counts(pair, *pair.files(write))
            verdict = "the same" if ours == theirs[name] else f"but llama-server {theirs[name]}"
            print(f"{name}: {ours}, {verdict}", flush=True)
    if "--record" in sys.argv:
        lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in theirs.items())
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
