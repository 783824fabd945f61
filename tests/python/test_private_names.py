"""Each adapter's `_compat.py` lists the frameworks' private names that the adapter uses.

This reads the source. The adapters' own tests look for overridden methods, which it cannot tell
from Roundel's, and check the lists against the frameworks.
"""

import ast
import re

import pytest

from harness import ROOT

PACKAGE = ROOT / "python" / "roundel"
ADAPTERS = "jax", "keras", "recipes", "sharding", "tensorflow", "torch"
OF_PYTHON = {"_exit", "_getframe", "_make", "_replace"}
#: A buffer of ours, an attribute that is set through `__dict__`, and the end of variables' names.
OTHER_STRINGS = {"_home", "_restorations", "_momentum"}
PRIVATE_MODULE = re.compile(
    r"(jax|keras|numpy|optax|tensorflow|tf_keras|torch)(\.\w+)*\.(_[a-zA-Z]\w*|src|python|tf2xla)"
    r"(\.\w+)*"
)


def nodes_of(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def is_own_object(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_by(nodes):
    names = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if is_own_object(node.value) else [])
    return names


def used_by(nodes):
    """Attributes, imports, and strings that name an attribute or a module."""
    for node in nodes:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def unlisted(nodes, own, listed):
    pieces = {id(each) for node in nodes if isinstance(node, ast.JoinedStr) for each in node.values}
    return {
        name
        for name in used_by(node for node in nodes if id(node) not in pieces)
        if re.fullmatch(r"_[a-zA-Z]\w*", name) or PRIVATE_MODULE.fullmatch(name)
        if not name.startswith("_roundel")
    } - {*own, *listed, *OF_PYTHON}


@pytest.mark.parametrize("adapter", [*ADAPTERS, "elastic", "export"])
def test_an_adapter_lists_the_private_names_that_it_uses(adapter):
    listing = [PACKAGE / adapter / "_compat.py"] if adapter in ADAPTERS else []
    texts = [each.value for each in nodes_of(listing) if isinstance(each, ast.Constant)]
    words = {word for text in texts if isinstance(text, str) for word in text.split()}
    listed = words | {part for word in words for part in re.split("[.:]", word)}
    nodes = nodes_of(set((PACKAGE / adapter).rglob("*.py")) - set(listing))
    own = defined_by([*nodes, *nodes_of([PACKAGE / "_core" / "gradient_plan.py"])]) | OTHER_STRINGS
    assert unlisted(nodes, own, listed) == set()


def test_each_way_of_using_a_private_name_is_found():
    source = """
import torch._inductor
from tensorflow.python.ops import math_ops
from torch.nn.modules.batchnorm import _NormBase

class Layer:
    def __init__(self, other):
        self._own = getattr(other, "_read_with_default", self._inherited)
        other._written = other._listed + other._own
"""
    nodes = list(ast.walk(ast.parse(source)))
    assert unlisted(nodes, defined_by(nodes), {"_listed"}) == {
        "torch._inductor",
        "tensorflow.python.ops.math_ops",
        "torch.nn.modules.batchnorm._NormBase",
        "_read_with_default",
        "_inherited",
        "_written",
    }
