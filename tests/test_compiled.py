"""What the kernels need of Numba's private parts is checked, and their cache never outlives its source."""

import importlib.util
import shutil

import numba
import pytest
from llvmlite import binding, ir
from numba.core import base, caching, cgutils

from blockmark import ConfigError, compiled
from blockmark.compiled import internals


def load(path):
    spec = importlib.util.spec_from_file_location("copy", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (cgutils, "get_or_insert_function"),
        (base.BaseContext, "make_array"),
        (ir.IRBuilder, "ctpop"),
        (numba.extending.models, "PrimitiveModel"),
        (numba.config, "CPU_FEATURES"),
        (binding, "get_host_cpu_features"),
    ],
)
def test_a_missing_name_is_reported_at_import(monkeypatch, owner, name):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    monkeypatch.delattr(owner, name)
    with pytest.raises(ConfigError, match=f"Numba {numba.__version__} lacks .*{name}"):
        load(internals.__file__)


def test_a_cache_that_ignores_the_functions_name_is_refused(monkeypatch):
    monkeypatch.setattr(caching.CompileResultCacheImpl, "get_filename_base", lambda *_: "same-for-every-version")
    with pytest.raises(ConfigError, match="outdated code"):
        compiled.kernel(lambda: 1)


@pytest.mark.parametrize("changed", ["scheme/neighbour.py", "base.py", "compiled/internals.py"])
def test_a_kernel_is_cached_anew_when_code_that_it_may_include_changes(tmp_path, changed):
    def cache_name():
        own = load(tmp_path / "compiled" / "__init__.py")
        return own.kernel(load(tmp_path / "scheme" / "kernel.py").one)._cache._impl.filename_base

    shutil.copytree(compiled.__path__[0], tmp_path / "compiled")
    (tmp_path / "scheme").mkdir()
    (tmp_path / "scheme" / "kernel.py").write_text("def one():\n    return 1\n")
    before = cache_name()
    assert cache_name() == before
    (tmp_path / changed).write_text("WIDTH = 4\n")
    assert cache_name() != before
