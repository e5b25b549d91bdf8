"""What importing the package does, reads and refuses."""

import json
import re
import shutil
from pathlib import Path

import pytest

import jax_aclnn as ja
from jax_aclnn import _native
from processes import error_of, linux_only, output_of

PRINT_INFO = "import json, jax_aclnn as ja; print(json.dumps(ja.info()))"


@linux_only
def test_importing_starts_no_thread_and_no_back_end():
    code = """
import os, jax
threads = set(os.listdir("/proc/self/task"))
import jax_aclnn
print(len(set(os.listdir("/proc/self/task")) - threads))
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a back end has started.
print(jax.device_count("cpu"))
"""
    assert output_of(code).split() == ["0", "3"]


def test_importing_imports_no_optional_package():
    code = "import sys, jax_aclnn; print(sorted({'equinox', 'flax', 'optax'} & set(sys.modules)))"
    assert output_of(code) == "[]"


def settings(**variables):
    info = json.loads(output_of(PRINT_INFO, **variables))
    return info["backend"], info["simd"], info["huge_pages"]


def test_unset_and_empty_variables_give_the_defaults():
    defaults = ("auto", _native.simd_levels()[-1], True)
    assert settings() == defaults
    assert settings(JAX_ACLNN_BACKEND="", JAX_ACLNN_SIMD="", JAX_ACLNN_HUGE_PAGES="") == defaults


def test_variables_change_the_settings_whatever_their_case():
    chosen = settings(JAX_ACLNN_BACKEND="XLA", JAX_ACLNN_SIMD="Baseline ", JAX_ACLNN_HUGE_PAGES="0")
    assert chosen == ("xla", "baseline", False)


@pytest.mark.parametrize(
    ("variable", "value", "choice"),
    [
        ("JAX_ACLNN_BACKEND", "gpu", "xla"),
        ("JAX_ACLNN_SIMD", "mmx", "baseline"),
        ("JAX_ACLNN_HUGE_PAGES", "2", "0"),
    ],
)
def test_a_bad_value_is_named_beside_the_choices(variable, value, choice):
    error = error_of("import jax_aclnn", **{variable: value})
    assert error.startswith(f"ValueError: {variable}: ")
    assert repr(value) in error and repr(choice) in error


def import_with_ffi(folder, offered):
    """Code that imports the package as if jaxlib offered that version, and counts its handlers."""
    header = folder / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n".format(*offered)
    )
    return f"""
import jax
registered = []
jax.ffi.include_dir = lambda: {str(folder)!r}
jax.ffi.register_ffi_target = lambda name, *_, **__: registered.append(name)
try:
    import jax_aclnn
except ImportError as error:
    print(error)
print(len(registered), "registered")
"""


def test_an_older_jaxlib_is_refused_before_a_handler_is_registered(tmp_path):
    major, minor = _native.FFI_VERSION
    output = output_of(import_with_ffi(tmp_path, (major, minor - 1)))
    assert "Upgrade jaxlib" in output and output.endswith("\n0 registered")


def test_a_newer_jaxlib_is_accepted(tmp_path):
    assert re.fullmatch(r"[1-9]\d* registered", output_of(import_with_ffi(tmp_path, (0, 99))))


def test_a_checkout_borrows_the_installed_extension(tmp_path):
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(ja.__file__).parent, tmp_path / "jax_aclnn", ignore=ignore)
    code = "import jax_aclnn as ja; print(ja.__file__, ja.embedding([[1], [2]], [1]))"
    output = output_of(code, cwd=tmp_path, path=[Path(_native.__file__).parents[1]])
    assert output == f"{tmp_path / 'jax_aclnn/__init__.py'} [[2]]"


def test_a_missing_extension_says_what_to_do():
    error = error_of("import sys; sys.modules['jax_aclnn._native'] = None; import jax_aclnn")
    assert error.startswith("ImportError: ") and "pip install ." in error
