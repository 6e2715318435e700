"""Loading the private copy of libllama, and its thread pool."""

import os
import subprocess
import sys

import pytest

from paceline import PacelineError
from paceline.native.bindings import require_instruction_set
from paceline.native.kernels import INSTRUCTION_SETS, kernel_library
from scripts.host import CHECKOUT


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_missing_instruction_set_is_named():
    available = kernel_library().instruction_sets
    require_instruction_set(available[0])
    missing = next(name for name in INSTRUCTION_SETS if name not in available)
    with pytest.raises(PacelineError, match=f"needs a CPU with {missing.upper()}"):
        require_instruction_set(missing)


def test_on_too_old_a_cpu_the_command_says_so_in_one_line():
    result = python(
        "-c",
        "import paceline_libs; paceline_libs.REQUIRED_INSTRUCTION_SET = 'avx9';"
        "from paceline.__main__ import main; main()",
    )
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: This build of Paceline needs a CPU with AVX9")


def test_llama_cpp_pythons_variables_do_not_redirect_the_library(tmp_path):
    variables = {"LLAMA_CPP_LIB_PATH": str(tmp_path), "MTMD_CPP_LIB": str(tmp_path)}
    result = python("-c", "import paceline.native.projector", **variables)
    assert result.returncode == 0, result.stderr


def test_the_smoke_test_of_installations_passes():
    result = python(CHECKOUT / "scripts/smoke_test.py")
    assert result.returncode == 0, result.stderr
