"""Writing a tool's result: whole or not at all, and never over one of its inputs."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.errors import OptionError
from paceline.models.conversions import DESCRIPTION_FILE
from paceline.models.shards import split_paths
from paceline.models.storage import explain_os_errors, publish


@contextmanager
def atomic_output(out: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a path to write in place of `out`, in an empty folder beside it.

    When the block succeeds, the files in that folder move next to `out` under their own names, so
    a model in shards is written like a single file. When it fails, nothing is left.
    """
    inputs = list(inputs)
    with explain_os_errors(f"write {out}"):
        check_output(out, inputs)
        work = Path(tempfile.mkdtemp(prefix=".paceline-", dir=out.parent))
        try:
            yield work / out.name
            # Backwards, so that a first shard appears only once the others are there.
            finished = sorted(work.iterdir(), reverse=True)
            for file in finished:
                check_output(out.with_name(file.name), inputs)
            for file in finished:
                publish(file, out.with_name(file.name))
        finally:
            shutil.rmtree(work, ignore_errors=True)


def check_output(out: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot take a file, or that leads to an input or a shard of one.

    The parts of a Hugging Face model count as inputs wherever they lie.
    """
    if not out.parent.is_dir():
        raise OptionError(f"Cannot write {out}: there is no folder {out.parent}.")
    if not out.exists():
        return
    if not out.is_file():
        raise OptionError(f"Cannot write {out}: it is a folder or a device, not a file.")
    if out.suffix == ".safetensors" or DESCRIPTION_FILE.fullmatch(
        out.name.removeprefix("adapter_")
    ):
        raise OptionError(f"Cannot write {out}: that would replace the input files of a model.")
    for each in inputs:
        for shard in split_paths(each) if each.name else ():
            if shard.exists() and shard.samefile(out):
                raise OptionError(f"Cannot write {out}: that would replace the input {shard}.")
