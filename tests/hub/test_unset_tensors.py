"""Subclasses of a pretrained model that add tensors, whose values `from_pretrained` discards."""

import pytest
import torch

from concern.errors import InputError
from tests.support import train, write

pytestmark = pytest.mark.xdist_group("hub")

MODELS = """
    import torch
    import transformers
    from torch import nn


    class Gated(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.gate = nn.Parameter(torch.tensor(0.7))
            self.register_buffer("mask", torch.ones(4, dtype=torch.bool), persistent=False)
            self.head = nn.Sequential(nn.Linear(4, 4), nn.PReLU())
            self.post_init()

        def forward(self, ids):
            return self.head(super().forward(ids).pooler_output) * self.gate * self.mask


    class Initialised(Gated):
        def _init_weights(self, module):
            super()._init_weights(module)
            if module is self and hasattr(self, "gate"):
                nn.init.constant_(self.gate, 0.7)
                self.mask.fill_(True)
            elif isinstance(module, nn.PReLU):
                module.reset_parameters()


    def samples():
        return torch.utils.data.TensorDataset(torch.ones(2, 3, dtype=torch.long), torch.ones(2, 4))
"""
EXPERIMENT = """
    package: [./gated.py]
    structure:
      builder:
        model: {class: %s.from_pretrained, pretrained_model_name_or_path: bert}
        loss: MSELoss
    train:
      data_loader: {dataset: {class: samples}, batch_size: 2}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 1e-9}}
      steps: 1
"""


def test_a_run_starts_only_if_each_added_tensor_has_a_value(project):
    import transformers

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=4, **sizes)).save_pretrained("bert")
    write("gated.py", MODELS)
    with pytest.raises(InputError, match=r"left `gate`, `mask`, `head.1.weight` of Gated .*`_init_weights`"):
        train(file=write("gated.yaml", EXPERIMENT % "Gated"))
    module = train(file=write("gated.yaml", EXPERIMENT % "Initialised")).module
    torch.testing.assert_close(
        [module.gate.item(), module.head[1].weight.item()], [0.7, 0.25], atol=1e-6, rtol=0
    )
    assert module.mask.all()
