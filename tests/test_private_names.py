"""PyTorch's private names stay in one file, but for the hooks that a module of ours overrides."""

import ast
from pathlib import Path

import torch

import uqconvert

OWNERS = (
    torch.nn.Conv2d(1, 1, 1),
    torch.empty(0),
    torch.optim.SGD([torch.empty(0)]),
    torch.fx.Graph().output(None),
)
OF_OBJECTS = {name for owner in OWNERS for name in dir(owner)}


def is_private(dotted):
    return any(part.startswith("_") and not part.startswith("__") for part in dotted.split("."))


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            yield from filter(is_private, (f"{node.module}.{each.name}" for each in node.names))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in ("torch", "nn", "fx") or (
                owner not in ("self", "super()") and node.attr in OF_OBJECTS
            ):
                yield ast.unparse(node)


def test_only_one_file_uses_them():
    found = {
        path.name: names
        for path in Path(uqconvert.__file__).parent.rglob("*.py")
        if (names := [*private_names(path)])
    }
    assert found.keys() == {"torch_internals.py"}, found
