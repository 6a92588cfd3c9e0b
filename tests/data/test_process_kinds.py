"""A data process or a collate function is known by its class, and not by the names in it."""

import pytest

from concern.config.plan import Call
from concern.errors import InputError
from concern.seeding import generator
from data.combined import JoinedDataset
from data.processes.colour import ColorJitter
from data.processes.device import sample_processes_among
from data.processes.running import run_processes
from data.processes.uint8 import Uint8Process


def objections_to(component):
    return [objection.problem for objection in sample_processes_among([Call(component, None, ())])]


def test_a_device_process_is_refused_for_its_base_and_not_for_its_module():
    in_dbs_folder = type("Mixup", (), {"__module__": "data.processes.mixup", "__call__": lambda self, x: x})
    assert objections_to(in_dbs_folder) == []
    assert objections_to(type("Mine", (ColorJitter,), {})) == ["Mine takes one sample, as ColorJitter does"]


def test_only_a_built_in_process_has_its_keys_checked():
    class Sharpen:
        needs = input_keys = ("scipy",)

        def __call__(self, sample):
            return sample | {"is_sharp": True}

    class Targets(Uint8Process):
        input_keys = ("polygons",)

        def apply_uint8(self, sample):
            return sample

    assert run_processes([Sharpen()], {}, generator(0)) == {"is_sharp": True}
    with pytest.raises(InputError, match="Targets needs `polygons`"):
        run_processes([Targets()], {}, generator(0))


def test_a_users_collate_function_may_have_any_attribute():
    class Collate:
        joined = join = True

    class Rows(list):
        collate = Collate()

    assert JoinedDataset([Rows([1]), Rows([2])]).collate is Rows.collate
