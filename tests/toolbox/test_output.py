import errno

import pytest

from paceline.errors import OptionError, ResourceError
from paceline.toolbox.output import atomic_output


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    (out := tmp_path / "out").write_text("old")
    with atomic_output(out, []) as draft:
        draft.write_text("new")
        assert out.read_text() == "old"
    assert out.read_text() == "new"
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space"), ResourceError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_nothing(tmp_path, failure, raised):
    with pytest.raises(raised), atomic_output(tmp_path / "out", []) as draft:
        draft.write_text("half")
        raise failure
    assert not list(tmp_path.iterdir())


def test_no_way_to_an_input_is_written(tmp_path):
    first, second = (tmp_path / f"x-0000{number}-of-00002.gguf" for number in (1, 2))
    first.write_text("1")
    second.write_text("2")
    (tmp_path / "soft").symlink_to(first)
    (tmp_path / "hard").hardlink_to(second)
    for out, written in [(name, name) for name in (second.name, "soft", "hard")] + [
        ("x.gguf", second.name)
    ]:
        refused = pytest.raises(OptionError, match="replace the input")
        with refused, atomic_output(tmp_path / out, [first]) as draft:
            draft.with_name(written).write_text("new")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["1", "1", "2", "2"]
