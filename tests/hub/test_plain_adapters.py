"""A peft model that the builder calls with `(input, target)` pairs."""

import pytest
import torch

from concern.errors import InputError
from tests.inference.support import labrig_
from tests.support import train, write

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("shared_process")]

PARTS = """
    import torch


    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


    def pairs():
        return torch.utils.data.TensorDataset(torch.eye(3), torch.ones(3, 1))
"""
EXPERIMENT = """
    package: [./plain.py]
    structure:
      builder:
        model:
          class: peft.get_peft_model
          model: {class: network}
          peft_config: {class: peft.LoraConfig, r: 2, target_modules: ["0"]}
        loss: MSELoss
    train:
      data_loader: {dataset: {class: pairs}, batch_size: 3}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1}}
      steps: 2
"""


def test_its_adapter_is_exported_as_a_folder(project, capsys):
    import peft

    write("plain.py", PARTS)
    file = write("plain.yaml", EXPERIMENT)
    result = train(file=file)
    labrig_("export", result.folder, "-o", "adapter")
    assert "its outputs for 3 samples are within 0 " in capsys.readouterr().out
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    expected = result.module(torch.eye(3))
    assert not torch.equal(base(torch.eye(3)), expected)
    assert torch.equal(peft.PeftModel.from_pretrained(base, "adapter")(torch.eye(3)), expected)
    plain = train("structure.builder.model={class: network}", file=file)
    with pytest.raises(InputError, match="Sequential has no `save_pretrained`"):
        labrig_("export", plain.folder, "-o", "other")
