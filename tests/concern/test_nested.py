from collections import OrderedDict, namedtuple
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch

from concern.attributes import walk_objects
from concern.nested import Unreadable, leaves, map_leaves, replace_at
from concern.tensors import is_sequence_without_tensors, map_tensors, tensors_by_path

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Box:
    content: object


def nested(first, second):
    return {"box": Box(Point(first, ["a", "b"])), "rest": (OrderedDict(only=MappingProxyType({0: second})),)}


def test_paths_name_keys_fields_and_indices():
    assert dict(leaves(nested(1, 2), is_sequence_without_tensors)) == {
        ("box", "content", "x"): 1,
        ("box", "content", "y"): ["a", "b"],
        ("rest",): nested(1, 2)["rest"],
    }
    tensor = torch.ones(1)
    assert list(tensors_by_path(nested(1, tensor))) == [("rest", 0, "only", 0)]


def test_containers_keep_their_types_and_the_original_its_values():
    original = nested(torch.tensor(1), torch.tensor(2))
    changed = [
        map_tensors(original, torch.neg),
        map_leaves(original, lambda path, leaf: -leaf if torch.is_tensor(leaf) else leaf),
        replace_at(original, {path: -tensor for path, tensor in tensors_by_path(original).items()}),
    ]
    assert set(map(repr, changed)) == {repr(nested(torch.tensor(-1), torch.tensor(-2)))}
    assert original == nested(1, 2)


@pytest.mark.parametrize("use", [len, bool, str, lambda value: value == 1, lambda value: value.upper()])
def test_a_placeholder_reports_a_use_whose_error_is_caught(use):
    uses = []
    batch = replace_at({"names": ["a"]}, {("names",): Unreadable(lambda: uses.append("read"))})
    assert not uses
    with suppress(TypeError):
        use(batch["names"])
    assert uses == ["read"]


def test_a_walk_names_each_object_once_by_its_shortest_path():
    shared = []
    root = Box({"far": Box(shared), "near": shared, "function": lambda: root, "number": 1})
    paths = ["root", "root.content", *(f"root.content[{key!r}]" for key in ("far", "near", "function"))]
    assert [path for path, _ in walk_objects([("root", root)])] == paths
    assert [path for path, _ in walk_objects([("root", root)], max_depth=1)] == paths[:2]
