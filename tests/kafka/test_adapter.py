"""The private names of Faust and aiokafka."""

import ast
import inspect
from pathlib import Path

import pytest

import blockmark_stream
from blockmark import ConfigError
from blockmark_stream.runners.kafka import faust_adapter
from blockmark_stream.runners.kafka.faust_adapter import PRIVATE_NAMES, check_private_names

LISTED = [(owner, name) for owner, names in PRIVATE_NAMES.items() for name in names]
OUR_OWN = {"_sources"}
# Python and mode add these to every class.
ADDED = {"_abc_impl", "_tasks"}


def test_the_installed_versions_have_them_all_and_the_adapter_uses_no_other():
    check_private_names()
    nodes = list(ast.walk(ast.parse(inspect.getsource(faust_adapter))))
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    defined = {name for own in classes for name in vars(getattr(faust_adapter, own)) if own != "Handler"}
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)} | defined
    private = {name for name in names if name.startswith("_") and not name.startswith("__")}
    assert private - OUR_OWN - ADDED == {name for _, name in LISTED if name.startswith("_")}


def test_no_other_module_imports_faust():
    sources = Path(blockmark_stream.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "import faust\n" in path.read_text()] == ["faust_adapter.py"]


@pytest.mark.parametrize(("owner", "name"), LISTED, ids=[name for _, name in LISTED])
def test_a_renamed_one_is_refused(owner, name, monkeypatch):
    for base in owner.__mro__[:-1]:
        for attribute, value in list(vars(base).items()):
            function = inspect.unwrap(value) if inspect.isfunction(value) else None
            if function and name in function.__code__.co_names:
                names = tuple("renamed" if old == name else old for old in function.__code__.co_names)
                monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=names))
            if attribute == name:
                monkeypatch.delattr(base, name)
    with pytest.raises(ConfigError, match=f"has no {name} in faust-streaming"):
        check_private_names()
