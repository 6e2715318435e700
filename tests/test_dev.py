"""`./dev`: what it installs and when, its command line, its lock file and the benchmarks."""

import dataclasses
import importlib
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.native.bindings import LLAMA_CPP_PYTHON
from paceline.storage import cache_folder
from scripts import backends, build, environment, host, lock_file, prefetch, simde
from scripts.build import Recipe, build_libs
from scripts.check_install import parse_exact_reply
from scripts.commands import parse
from scripts.host import SetupError

REAL_CACHE = host.cache_folder()
DEPENDENCIES, EDITABLE, DEV_TOOLS = "dependencies", "editable install", "dev tools"
LIBLLAMA, KERNELS = "compile libllama", "compile the kernels"
EVERYTHING = [DEPENDENCIES, LIBLLAMA, KERNELS, EDITABLE]
ALL_BUT_LIBLLAMA = [DEPENDENCIES, KERNELS, EDITABLE]


class FakeInstallers:
    """Stands in for uv, pip and CMake, and records the steps that they are asked to run."""

    def __init__(self):
        self.steps = []
        self.configuration = ()
        self.failing_step = None
        self.during_compile = lambda: None

    def create_venv(self, folder):
        (folder / "bin").mkdir(parents=True, exist_ok=True)
        (folder / "bin/python").touch()
        return folder / "bin/python"

    def run_pip(self, *command, failure):
        self._record(command[-1].partition("==")[0], failure)

    def run_cmake(self, *command, failure, env):
        match command[1:]:
            case ["-S", *_]:
                self.configuration = command
            case ["--build", _]:
                self.during_compile()
                self._record(LIBLLAMA, failure)
            case ["--build", *_]:
                self._record(KERNELS, failure)
            case ["--install", *_, component, "--prefix", prefix]:
                (prefix / "paceline_libs").mkdir(exist_ok=True)
                (prefix / "paceline_libs" / component).touch()

    def run_uv(self, *arguments, failure, env=None):
        assert "requirements.lock" in arguments
        step = DEV_TOOLS if "--extra" in arguments else DEPENDENCIES
        self._record(EDITABLE if "--editable" in arguments else step, failure)

    def _record(self, step, failure):
        self.steps.append(step)
        if step == self.failing_step:
            raise SetupError(failure)

    def set_up(self, backend=None, **options):
        self.steps.clear()
        environment.set_up(backend, **options)
        return self.steps


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Fake installers for a checkout in `tmp_path`."""
    tools = FakeInstallers()
    for folder in ("kernels", "libllama"):
        (tmp_path / folder).mkdir()
    for name in ("pyproject.toml", "requirements.lock", "CMakeLists.txt"):
        (tmp_path / name).write_text("first")
    use_checkout(monkeypatch, tmp_path)
    monkeypatch.setattr(environment, "choose_backend", lambda: "cpu")
    monkeypatch.setattr(environment, "run_uv", tools.run_uv)
    monkeypatch.setattr(environment, "run", tools.run_pip)
    monkeypatch.setattr(environment, "create_venv", tools.create_venv)
    monkeypatch.setattr(build, "run", tools.run_cmake)
    monkeypatch.setattr(build, "_build_tools", lambda: tmp_path)
    return tools


def use_checkout(monkeypatch, checkout):
    monkeypatch.setattr(build, "CHECKOUT", checkout)
    monkeypatch.setattr(environment, "CHECKOUT", checkout)
    monkeypatch.setattr(environment, "VENV", environment.choose_venv(checkout))
    monkeypatch.setattr(environment, "PYPROJECT", checkout / "pyproject.toml")
    monkeypatch.setattr(environment, "LOCK_FILE", checkout / "requirements.lock")


def test_the_recipe_follows_the_pin_the_back_end_and_the_users_arguments(monkeypatch):
    cpu = Recipe.for_backend("cpu")
    assert cpu.key.startswith(f"{LLAMA_CPP_PYTHON}-")
    assert cpu.cmake_arguments == ("-DGGML_NATIVE=ON", "-DGGML_METAL=OFF")
    monkeypatch.setenv("CMAKE_ARGS", " -DA='1 2' ")
    wheel = Recipe.for_backend("cuda", is_native=False)
    assert wheel.cmake_arguments == ("-DGGML_NATIVE=OFF", "-DGGML_CUDA=ON", "-DA=1 2")


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Recipe)])
def test_every_part_of_the_recipe_is_in_the_key(field):
    recipe = Recipe.for_backend("cpu")
    assert recipe.key == Recipe.for_backend("cpu").key
    assert recipe.key != dataclasses.replace(recipe, **{field: "other"}).key


def test_two_builds_at_once_compile_libllama_once(tools, monkeypatch):
    second_is_waiting = threading.Event()
    monkeypatch.setattr(host, "log", lambda message: second_is_waiting.set())
    tools.during_compile = lambda: second_is_waiting.wait(60)
    with ThreadPoolExecutor() as pool:
        list(pool.map(build_libs, [Recipe.for_backend("cpu")] * 2, ["fastest"] * 2))
    assert sorted(tools.steps) == [LIBLLAMA, KERNELS, KERNELS]


def test_only_what_changed_is_redone(tools, tmp_path):
    assert tools.set_up() == EVERYTHING
    assert "-DPACELINE_KERNELS=fastest" in tools.configuration
    installed = (tmp_path / ".venv/share/paceline_libs").iterdir()
    assert sorted(path.name for path in installed) == ["kernels", "libllama"]
    assert tools.set_up() == []
    (tmp_path / "kernels/tile.h").write_text("// new")
    assert tools.set_up() == ALL_BUT_LIBLLAMA
    for name in ("requirements.lock", "pyproject.toml"):
        (tmp_path / name).write_text("second")
        assert tools.set_up() == [DEPENDENCIES, EDITABLE]
    assert tools.set_up("cuda") == EVERYTHING
    assert tools.set_up("cpu") == ALL_BUT_LIBLLAMA
    (tmp_path / "libllama/requirements.txt").write_text("another pin")
    assert tools.set_up() == EVERYTHING
    assert tools.set_up(dev_tools=True) == [*ALL_BUT_LIBLLAMA, "torch", DEV_TOOLS]
    assert "-DPACELINE_KERNELS=supported" in tools.configuration
    assert tools.set_up() == []
    (tmp_path / ".venv/bin/python").unlink()
    assert tools.set_up() == [*ALL_BUT_LIBLLAMA, "torch", DEV_TOOLS]


@pytest.mark.parametrize(
    ("programs", "expected"),
    [
        ({}, "cpu"),
        ({"nvcc": ""}, "cpu"),
        ({"nvidia-smi": "echo GPU 0: RTX"}, "cpu"),
        ({"nvidia-smi": "echo GPU access blocked; exit 9", "nvcc": ""}, "cpu"),
        ({"nvidia-smi": "echo GPU 0: RTX", "nvcc": ""}, "cuda"),
        ({"vulkaninfo": "echo PHYSICAL_DEVICE_TYPE_DISCRETE_GPU"}, "cpu"),
        ({"vulkaninfo": "echo PHYSICAL_DEVICE_TYPE_DISCRETE_GPU", "glslc": ""}, "vulkan"),
        ({"vulkaninfo": "echo PHYSICAL_DEVICE_TYPE_CPU", "glslc": ""}, "cpu"),
    ],
)
def test_a_gpus_back_end_needs_the_gpu_and_its_tools(
    programs, expected, tmp_path, monkeypatch, capsys
):
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for header in ("vulkan/vulkan.hpp", "spirv/unified1/spirv.hpp"):
        (tmp_path / "include" / header).mkdir(parents=True)
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(backends, "is_apple_silicon", lambda: False)
    assert backends.choose_backend() == expected
    assert f"the {expected} back end, since" in capsys.readouterr().err
    monkeypatch.setattr(backends, "is_apple_silicon", lambda: True)
    assert backends.choose_backend() == "metal"


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("run owner/repo Hello", "owner/repo"),
        ("serve owner/repo:Q8_0 --port 1", "owner/repo:Q8_0"),
        ("run owner/repo --offline", None),
        ("run owner/repo -hff other.gguf", None),
        ("run -md owner/draft model.gguf", None),
        ("run models/model.gguf", None),
        ("run tests/support:Q8_0", None),
        ("test owner/repo", None),
        ("run", None),
    ],
)
def test_only_a_plainly_named_repository_is_downloaded_early(line, model, monkeypatch):
    monkeypatch.chdir(host.CHECKOUT)
    assert prefetch.model_to_prefetch(line.split()) == model


def test_a_moved_checkout_is_installed_again(tools, tmp_path, tmp_path_factory, monkeypatch):
    tools.set_up()
    moved = tmp_path_factory.mktemp("moved")
    for name in (".venv", "libllama", "CMakeLists.txt", "pyproject.toml", "requirements.lock"):
        (tmp_path / name).rename(moved / name)
    use_checkout(monkeypatch, moved)
    assert tools.set_up() == [DEPENDENCIES, EDITABLE]


def test_a_venv_that_something_else_made_is_left_alone(tools, tmp_path, monkeypatch):
    assert environment.choose_venv(tmp_path) == tmp_path / ".venv"
    (tmp_path / ".venv").mkdir()
    theirs = tmp_path / ".venv/pyvenv.cfg"
    theirs.write_text("uv = 1")
    use_checkout(monkeypatch, tmp_path)
    assert tools.set_up() == EVERYTHING
    assert environment.choose_venv(tmp_path) == environment.VENV == tmp_path / "build/venv"
    assert list(theirs.parent.iterdir()) == [theirs]


def test_a_set_up_that_failed_at_once_still_owns_its_venv(tools, tmp_path, monkeypatch):
    def fail(folder):
        (folder / "bin").mkdir(parents=True)
        raise SetupError

    monkeypatch.setattr(environment, "create_venv", fail)
    with pytest.raises(SetupError):
        tools.set_up()
    assert environment.choose_venv(tmp_path) == tmp_path / ".venv"


def test_added_packages_and_pip_outlive_a_move_and_a_replaced_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(REAL_CACHE))  # which has uv already
    host.create_venv(tmp_path / "first")
    (next(tmp_path.glob("first/lib/*/site-packages")) / "added.py").write_text("print('kept')")

    venv = (tmp_path / "first").rename(tmp_path / "moved here")
    assert b"moved here" in subprocess.check_output([venv / "bin/pip", "--version"])

    for link in venv.glob("bin/python*"):
        link.unlink()
        link.symlink_to(tmp_path / "gone")
    assert subprocess.check_output([host.create_venv(venv), "-m", "added"]) == b"kept\n"


def test_the_back_end_is_remembered_even_if_the_installation_fails(tools):
    tools.failing_step = EDITABLE
    with pytest.raises(SetupError):
        tools.set_up("vulkan")
    tools.failing_step = None
    assert tools.set_up() == ALL_BUT_LIBLLAMA
    assert tools.set_up("vulkan") == []


def test_a_failed_build_caches_nothing_and_leaves_the_old_environment(tools):
    tools.set_up()
    tools.failing_step = LIBLLAMA
    with pytest.raises(SetupError, match="CUDA=ON failed"):
        tools.set_up("cuda")
    assert len(list(cache_folder().rglob("libllama/*/libllama"))) == 1
    assert tools.set_up() == []


def test_a_back_end_that_was_only_guessed_falls_back_to_the_cpu(tools, monkeypatch, capsys):
    def fail_for_cuda():
        if "-DGGML_CUDA=ON" in tools.configuration:
            raise SetupError

    monkeypatch.setattr(environment, "choose_backend", lambda: "cuda")
    tools.during_compile = fail_for_cuda
    assert environment.set_up(None).backend == "cpu"
    assert "cuda back end cannot be built here" in capsys.readouterr().err
    assert tools.set_up() == []


def test_the_lock_file_holds_only_pins():
    """A URL or a path would tie it to the machine on which it was written."""
    _, *lines = lock_file.LOCK_FILE.read_text().splitlines()
    assert f"torch=={lock_file.pinned_version('torch')}" in lines
    assert [line for line in lines if not re.fullmatch(r"[\w-]+==[\w.]+( ; [^/]+)?", line)] == []


def test_the_lock_file_check_notices_a_changed_requirement_and_nothing_else(tmp_path, monkeypatch):
    original = lock_file.PYPROJECT.read_text("utf-8")
    monkeypatch.setattr(lock_file, "PYPROJECT", tmp_path / "pyproject.toml")
    lock_file.PYPROJECT.write_text(original + "[tool.other]\n", "utf-8")
    lock_file.check_lock_file()
    lock_file.PYPROJECT.write_text(original.replace('"pytest",', '"pytest<3",'), "utf-8")
    with pytest.raises(SetupError, match=r"run `\./dev lock`"):
        lock_file.check_lock_file()


def test_a_missing_compiler_is_named_before_any_work(tools, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"No C\+\+ compiler.*no-such-compiler"):
        tools.set_up()
    assert tools.steps == []


def test_a_step_writes_only_to_stderr_and_reports_failure(capfd):
    with pytest.raises(SetupError, match="It failed"):
        host.run(sys.executable, "-c", "print('chatter'); exit(1)", failure="It failed.")
    assert capfd.readouterr() == ("", "chatter\n")


def test_without_apt_the_user_is_told_to_install_simde(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv(simde.VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(simde, "SYSTEM_HEADERS", tmp_path / "absent")
    assert simde.simde_variables() == {}
    assert "install SIMDe" in capsys.readouterr().err
    (cache_folder() / "include/simde/x86").mkdir(parents=True)
    assert simde.simde_variables() == {simde.VARIABLE: str(cache_folder() / "include")}


@pytest.mark.parametrize(
    ("line", "backend", "command"),
    [
        ("setup --backend cuda", "cuda", "setup"),
        ("--backend metal setup", "metal", "setup"),
        ("--backend=cuda run model -n 8", "cuda", "run model -n 8"),
        ("run model --help -- --backend cuda", None, "run model --help -- --backend cuda"),
        ("setup --tools", None, "setup"),
        ("lock --upgrade", None, "lock --upgrade"),
        ("test -k dev", None, "test -k dev"),
    ],
)
def test_a_commands_arguments_pass_through(line, backend, command):
    options = parse(line.split())
    assert (options.backend, options.command) == (backend, command.split())


@pytest.mark.parametrize("line", ["", "setup cuda", "setup --backend tpu", "lint --fix"])
def test_a_wrong_command_line_stops_before_set_up(line):
    with pytest.raises(SystemExit, match="2"):
        parse(line.split())


def test_the_benchmarks_import():
    """No test runs them, so this is what notices when a name that they use has gone."""
    names = {path.stem for path in (host.CHECKOUT / "benchmarks").glob("[a-z]*.py")}
    for name in sorted(names - {"agent_clients"}):  # which runs in an environment of its own
        importlib.import_module(f"benchmarks.{name}")


def test_the_install_check_requires_an_exact_reply_with_text():
    good = '{"text": "Hello", "exact": true}'
    assert parse_exact_reply(0, good) == "Hello"
    with pytest.raises(SetupError, match="status 1"):
        parse_exact_reply(1, good)
    for bad in ["Hello", "[]", good.replace("Hello", ""), good.replace("true", "false")]:
        with pytest.raises(SetupError, match="Expected a JSON object"):
            parse_exact_reply(0, bad)
