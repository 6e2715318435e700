import json

from click.testing import CliRunner

from paceline.cli.main import cli


def paceline(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


def test_what_run_saves_is_reused_listed_and_cleared(tiny, tmp_path):
    folder = ["--prompt-cache-dir", tmp_path]

    def cached(prompt, *flags):
        result = paceline("run", tiny(), "--raw", "-p", prompt, "-n", 1, "--json", *folder, *flags)
        return json.loads(result.stdout)["timings"]["cache_n"]

    assert [cached("we go to the " * 9, "--cache-key", "plan") for _ in range(2)] == [0, 37]
    cached("something else", "--cache-key", "\x1b[2J")
    (tmp_path / f"{'0' * 16}-{'0' * 32}.paceline").write_text("junk")
    (tmp_path / "notes.txt").write_text("mine")

    listing = paceline("cache", *folder)
    rows = listing.stdout.splitlines()[1:]
    assert "not one of Paceline's" in rows[0]
    assert rows[1].endswith(r"'\x1b[2J'")
    assert rows[2].split()[-3:] == ["38", "llama.gguf", "plan"]
    assert listing.stderr.startswith("3 conversations")

    cleared = paceline("cache", "clear", *folder, "--cache-key", "plan", "--json")
    assert [each["tokens"] for each in json.loads(cleared.stdout)] == [38]
    assert paceline("cache", "clear", *folder).stderr.startswith("Deleted 2 conversations")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
