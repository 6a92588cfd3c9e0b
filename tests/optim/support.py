import textwrap

import torch

from tests.support import column, same, straight_and_resumed, variant, weights

STEPS = 12  # in four epochs
SMALL = """\
define: [{name: points, class: Points, size: 24}]
validation: {interval: 3, data_loaders: {dev: {dataset: {size: 8}}}}
logger: {log_interval: 1}
train:
  data_loader: {shuffle: false}
  epochs: 4
"""


def small(train_section, more=""):
    return variant(more + SMALL + textwrap.indent(textwrap.dedent(train_section).lstrip("\n"), "  "))


def assert_like_a_plain_loop(stopped_at, schedule, create, interval):
    """`create(optimizer)` gives the scheduler that the YAML text `schedule` should stand for."""
    file = small(f"scheduler:\n  parameter_groups: {{first: {{lr: 0.03}}}}\n  learning_rate: {schedule}")
    result, start = straight_and_resumed(stopped_at, file)
    model, rates = start.model, []
    groups = [{"params": model.last.parameters()}, {"params": model.first.parameters(), "lr": 0.03}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    scheduler = create(optimizer)
    for epoch in range(4):
        for batch in start.batches:
            rates.append(tuple(group["lr"] for group in optimizer.param_groups))
            optimizer.zero_grad()
            model(batch)[0].backward()
            optimizer.step()
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
        elif interval == "validation":
            scheduler.step(column(result, "accuracy", "dev")[epoch])
    assert len(set(rates)) > 1
    assert list(zip(column(result, "lr"), column(result, "lr_1"), strict=True)) == rates
    assert same(weights(result.folder), model.state_dict())
