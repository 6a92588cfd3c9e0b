"""On a GPU: a training step of the ResNet-18 detector over a hand-written loop's, and `predict` over eager.

The step takes 16 pages of 640 × 640 from memory, so both loops pay only for moving them.
"""

import time
from functools import partial

import numpy as np
import torch

import labrig
from benchmarks.detector import train_detector
from benchmarks.harness import compare, scratch_project
from concern.tensors import to_device
from experiment.detection.detector import Detector, Source
from experiment.recipe import Recipe

WARM_UP, STEPS = 5, 25
GPU = torch.device("cuda")
SETTINGS = [
    "train_data.processes.1.size=[640,640]",
    "train_data.page_size=[640,640]",
    "train.data_loader.batch_size=16",
]
BATCHES: list[dict[str, torch.Tensor]] = []


class Ready:
    """Gives one batch that was made beforehand, whatever its samples."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> int:
        return index

    def collate(self, samples: list[int]) -> dict[str, torch.Tensor]:
        return BATCHES[0]


class Clock:
    seconds = 0.0

    def after_step(self, trainer: labrig.Trainer) -> None:
        self.tick(trainer.step)

    def tick(self, step: int) -> None:
        if step in (WARM_UP, WARM_UP + STEPS):
            torch.cuda.synchronize()
            Clock.seconds = time.perf_counter() - Clock.seconds * (step > WARM_UP)


def with_labrig(precision: str) -> float:
    ready = [
        "train.data_loader.dataset=__main__.Ready",
        "hooks=[__main__.Clock]",
        f"train.steps={WARM_UP + STEPS}",
    ]
    train_detector(*ready, f"precision={precision}", "cudnn_benchmark=true")
    return Clock.seconds / STEPS


def by_hand(precision: str) -> float:
    torch.backends.cudnn.benchmark = True
    recipe = Recipe("detector.yaml")
    model = recipe.build_model(recipe.build(train=None, validation=None), GPU)
    optimizer = torch.optim.SGD(model.parameters(), 0.007, momentum=0.9)
    for step in range(1, WARM_UP + STEPS + 1):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
            loss = sum(
                model({key: one.to(GPU, non_blocking=True) for key, one in BATCHES[0].items()})[0].values()
            )
        loss.backward()
        optimizer.step()
        Clock().tick(step)
    return Clock.seconds / STEPS


def per_image(detector: Detector) -> float:
    prepared = detector.prepare(np.zeros((720, 1280, 3), np.uint8), "blank")
    for step in range(1, WARM_UP + STEPS + 1):
        detector.run(prepared)
        Clock().tick(step)
    return Clock.seconds / STEPS


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    print(torch.cuda.get_device_name())
    with scratch_project():
        checkpoint = train_detector().checkpoint
        loader = Recipe("detector.yaml", SETTINGS).build(validation=None).train.data_loader
        batch = to_device(next(loader.feed(0, training=True).first_epoch()).content, torch.device("cpu"))
        BATCHES.append({key: one.pin_memory() for key, one in batch.items() if torch.is_tensor(one)})
        for precision in ("fp32", "bf16"):
            compare(
                f"a {precision} step over a hand-written one",
                partial(with_labrig, precision),
                partial(by_hand, precision),
                5,
            )
        eager, fast = (Detector(Source.of_weights(checkpoint), GPU) for _ in range(2))
        fast.speed_up()
        compare("eager over predict", partial(per_image, eager), partial(per_image, fast))
