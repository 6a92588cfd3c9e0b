import torch

import labrig


class Adapting(torch.nn.Linear):
    sized_for = None

    def adapt_weights(self, state_dict):
        return {name: weight[:1] for name, weight in state_dict.items()}

    def size_for(self, state_dict):
        self.sized_for = sorted(state_dict)


def train(model, steps, **checkpoint):
    data = [(torch.ones(2), torch.ones(1))] * 2
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0}}
    settings = {
        "data_loader": {"dataset": data},
        "scheduler": scheduler,
        "steps": steps,
        "checkpoint": checkpoint,
    }
    return labrig.load(
        {"structure": {"builder": {"model": model, "loss": "MSELoss"}}, "train": settings}
    ).train()


def test_a_module_that_the_builder_joins_to_a_loss_can_adapt_its_weights_and_its_sizes(project):
    wider = torch.nn.Linear(2, 3)
    torch.save(wider.state_dict(), "wider.pt")
    first = train(Adapting(2, 1), 1, weights="wider.pt")
    assert torch.equal(first.module.weight, wider.weight[:1])
    assert train(Adapting(2, 1), 2, resume=first.folder).module.sized_for == ["bias", "weight"]
