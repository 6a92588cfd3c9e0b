import logging
import os
import random
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

import labrig
from data.loading.loader import DataLoader
from data.loading.sampler import Position
from tests.data.support import assert_resumes, flat, read, split_of, through_file, warnings
from tests.distributed.support import job, run, together
from tests.support import AUTO, add_parts, assert_same_run, column, log, resumed_at, rows, train


def own_part(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Whole(IterableDataset):
    scale = 1

    def __iter__(self):
        return iter(random.sample(range(0, 16 * self.scale, self.scale), 16))


class Parted(IterableDataset):
    def __iter__(self):
        own = own_part(range(16))
        return iter(random.sample(own, len(own)))


class Seekable(IterableDataset):
    at = 0

    def __iter__(self):
        for item in own_part(range(16))[self.at :]:
            self.at += 1
            yield item
        self.at = 0

    def state_dict(self):
        return {"at": (self.at,)}

    def load_state_dict(self, state):
        (self.at,) = state["at"]


def loader(dataset, workers=2, size=3, **keys):
    return DataLoader(dataset=dataset, batch_size=size, num_workers=workers, collect_fn=list, **keys)


@pytest.mark.parametrize("make", [Parted, Seekable])
def test_a_split_stream_gives_each_sample_once_and_resumes(make, caplog):
    caplog.set_level(logging.INFO, "labrig")
    epochs = assert_resumes(lambda: loader(make(), drop_last=False), 12, caplog, at=[1, 4, 5, 6, 9])
    assert [sorted(flat(epoch)) for epoch in epochs] == [list(range(16))] * 2
    assert [len(batch) for batch in epochs[0]] == [3, 3, 3, 3, 3, 1]
    assert [{one % 2 for one in batch} for batch in epochs[0][:4]] == [{0}, {1}, {0}, {1}]
    assert ("replaying" in caplog.text) == (make is Parted)


def test_a_run_keeps_the_split_that_it_began_with(caplog):
    caplog.set_level(logging.INFO, "labrig")
    for before, after in [(2, 0), (0, 2)]:
        straight, checkpoints = read(loader(Parted(), before), 7)
        assert read(loader(Parted(), after), 7, checkpoints[1])[0] == straight[2:]
    assert ["num_workers=2" in message for message in warnings(caplog)] == [True]
    assert "began with Parted unsplit" in caplog.text


def test_any_other_stream_gets_one_worker_which_changes_no_bit():
    straight, checkpoints = read(loader(Whole(), 0), 12)
    in_worker, its_checkpoints = read(loader(Whole()), 12)
    assert in_worker == straight
    assert read(loader(Whole()), 12, checkpoints[6])[0] == straight[7:]
    assert read(loader(Whole(), 0), 12, its_checkpoints[6])[0] == straight[7:]
    for training in (True, False):
        feed = DataLoader(dataset=Parted(), num_workers=1, collect_fn=lambda _: os.getpid()).feed(0, training)
        assert [batch.content == os.getpid() for batch in feed.first_epoch()] == [False] * 16


def test_only_a_stream_that_takes_a_part_is_split():
    def workers(dataset, wanted=None, training=True):
        return getattr(split_of(loader(dataset, 3, split_stream=wanted), training), "workers", None)

    assert workers(ChainDataset([Parted(), Seekable()])) == workers(Whole(), wanted=True) == 3
    assert workers(ChainDataset([Parted(), Whole()])) is None
    assert workers(Parted(), wanted=False) is workers(Parted(), training=False) is None


class NamesItOnly(Whole):
    def unused(self):
        return get_worker_info(), "world_size"


class AsksForAMessage(Whole):
    def __iter__(self):
        logging.debug("in worker %s", getattr(get_worker_info(), "id", None))
        return super().__iter__()


class CollatesItself(IterableDataset):
    def __iter__(self):
        return (torch.utils.data.default_collate([torch.tensor(item)]).item() for item in range(16))


@pytest.mark.parametrize("make", [NamesItOnly, AsksForAMessage, CollatesItself])
def test_a_stream_that_takes_no_part_is_read_once_whatever_its_code_says(make):
    in_worker, checkpoints = read(loader(make(), size=4), 8)
    assert checkpoints[3][1] == Position(1, 0) and sorted(flat(in_worker[:4])) == list(range(16))
    assert in_worker == read(loader(make(), 0, size=4), 8)[0]


def test_a_stream_is_split_however_it_comes_to_ask():
    class Indirect(IterableDataset):
        def __iter__(self):
            info = getattr(torch.utils.data, "_".join(["get", "worker", "info"]))()
            return iter(range(info.id, 16, info.num_workers) if info else range(16))

    assert split_of(loader(Indirect())).workers == 2


@pytest.mark.parametrize("choose", [list, own_part])
def test_no_sample_is_lost_to_observing_a_stream_that_can_be_read_once(tmp_path, choose):
    class Spool(IterableDataset):
        def __iter__(self):
            for number in choose(range(6)):
                (tmp_path / str(number)).unlink()
                yield number

    for number in range(6):
        (tmp_path / str(number)).touch()
    assert sorted(flat(read(loader(Spool()), 2)[0])) == list(range(6))


class Made(IterableDataset):
    """The samples that a function makes of the worker's id and the number of workers."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        info = get_worker_info()
        yield from self.make(info.id, info.num_workers) if info else self.make(0, 1)


def shuffled(size):
    return random.sample(range(size), size)


@pytest.mark.parametrize("setting", [None, "by_worker"])
@pytest.mark.parametrize(
    "make",
    [
        lambda part, parts: shuffled(16)[part::parts],
        lambda part, parts: islice(torch.randperm(16).tolist(), part, None, parts),
        lambda part, parts: np.array_split(np.random.permutation(16), parts)[part].tolist(),
        lambda part, parts: [item for place, item in enumerate(shuffled(16)) if place % parts == part],
    ],
    ids=["slice", "islice", "array_split", "remainder"],
)
def test_a_stream_that_shuffles_before_it_takes_its_part_gives_each_sample_once(make, setting, caplog):
    def make_loader():
        return loader(Made(make), size=4, split_stream=setting)

    first, second = assert_resumes(make_loader, 8, caplog, at=[3])
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(16)) and first != second
    assert split_of(make_loader()).workers == 2


def test_a_stream_that_shuffles_in_set_epoch_gives_each_sample_once():
    class Reshuffled(IterableDataset):
        def set_epoch(self, epoch):
            self.order = shuffled(16)

        def __iter__(self):
            return iter(own_part(self.order))

    assert sorted(flat(read(loader(Reshuffled(), size=4), 4)[0])) == list(range(16))


def test_the_workers_of_a_declared_stream_draw_other_random_samples():
    def from_own_generator(part, parts):
        generator = random.Random(random.random())
        return (generator.random() for _ in count())

    assert len(set(flat(read(loader(Made(from_own_generator), split_stream="by_worker"), 4)[0]))) == 12


def test_printing_the_number_of_workers_does_not_split_a_stream():
    def announced(part, parts):
        print("worker %d of %d" % (part, parts), f"{parts:02}", parts > 1)  # noqa: UP031
        return shuffled(16)

    assert sorted(flat(read(loader(Made(announced), size=4), 4)[0])) == list(range(16))
    assert split_of(loader(Made(announced))) is None


def with_undivided_tail(size):
    return Made(lambda part, parts: chain(range(part, size, parts), range(size, size + 8)))


def test_a_short_stream_that_divides_only_some_of_its_samples_is_read_whole():
    assert flat(read(loader(with_undivided_tail(16), size=4), 7)[0]) == [*range(24), *range(4)]


def test_a_long_stream_that_divides_only_some_of_its_samples_stops_in_its_first_epoch():
    with pytest.raises(labrig.InputError, match=r"end Made with the same samples.*`split_stream: false`"):
        read(loader(with_undivided_tail(400), size=8), 52)


def with_shared_middle(size, middle):
    def make(part, parts):
        return chain(range(part, size, parts), middle(parts), range(1000 + part, 1000 + size, parts))

    return Made(make)


def test_a_stream_that_repeats_samples_in_the_middle_of_its_parts_is_read_whole_or_stops():
    def undivided(parts):
        return range(500, 516)

    assert len(set(flat(read(loader(with_shared_middle(16, undivided), size=4), 12)[0]))) == 48
    with pytest.raises(labrig.InputError, match=r"has 618 samples, but its 2 parts give 634.*`split_stream"):
        read(loader(with_shared_middle(301, undivided), size=20), 34)


def test_parts_that_share_samples_which_the_data_has_twice_stay_split():
    twice = with_shared_middle(16, lambda parts: [*range(500, 516)] * (2 // parts))
    assert split_of(loader(twice, size=4)).workers == 2


def test_parts_that_end_with_the_same_padding_stay_split():
    padded = Made(lambda part, parts: [*range(1 + part, 13, parts), 0, 0])
    assert split_of(loader(padded)).workers == 2


def with_noise(numbers):
    return Made(lambda part, parts: (number + random.Random(part).random() for number in numbers()))


@pytest.mark.parametrize("size, steps", [(16, 1), (200, 50)], ids=["short", "long"])
def test_a_finite_stream_that_uses_the_id_only_as_a_seed_must_be_declared(size, steps):
    stream = with_noise(lambda: range(size))
    with pytest.raises(labrig.InputError, match="does not divide them by the number of workers"):
        read(loader(stream, size=8), steps)
    batches = read(loader(stream, size=8, split_stream=False), size // 8)[0]
    assert list(map(int, flat(batches))) == list(range(size))


def test_an_endless_stream_that_uses_the_id_as_a_seed_is_split_and_says_so(caplog):
    caplog.set_level(logging.INFO, "labrig")
    assert len(set(flat(read(loader(with_noise(count)), 4)[0]))) == 12
    assert "read as an endless random stream" in caplog.text


def test_a_checkpoint_from_before_the_first_batch_leaves_the_split_open():
    state = through_file(loader(Parted()).feed(0, True).state_at(None))
    assert read(loader(Parted()), 7, (0, Position(), state))[0] == read(loader(Parted()), 7)[0]


def test_a_resumed_split_whose_workers_now_read_the_same_samples_is_refused():
    class Counting(IterableDataset):
        def __iter__(self):
            return iter(range(16))

    after_epoch = read(loader(Parted(), size=4), 4)[1][-1]
    with pytest.raises(labrig.InputError, match="begin Counting with the same samples"):
        read(loader(Counting(), size=4), 6, after_epoch)


def test_shuffle_is_refused_for_a_plain_stream_that_the_check_did_not_see():
    with pytest.raises(labrig.InputError, match="`shuffle` needs a dataset with indices"):
        loader(Whole(), shuffle=True).feed(0, True)


def test_a_change_that_the_workers_cannot_see_is_refused():
    dataset = Whole()
    with pytest.raises(labrig.InputError, match=r"Whole\.scale changed during the run"):
        read(loader(dataset), 3, after_step=lambda step: setattr(dataset, "scale", 2))


@pytest.mark.parametrize("wanted", [False, True])
def test_a_change_between_epochs_reaches_the_workers(wanted):
    dataset = Whole()
    change = lambda step: step == 2 and setattr(dataset, "scale", 2)  # noqa: E731
    batches = read(loader(dataset, size=16 if wanted else 8, split_stream=wanted), 4, after_step=change)[0]
    assert (max(flat(batches[:2])), max(flat(batches[2:]))) == (15, 30)


def test_workers_may_write_to_shared_memory():
    class ByEpoch(Parted):
        def __init__(self):
            self.epoch = torch.zeros(()).share_memory_()

        def set_epoch(self, epoch):
            self.epoch.fill_(epoch)

    dataset = ByEpoch()
    read(loader(dataset, size=8), 4)
    assert dataset.epoch == 1


def test_a_workers_error_names_its_sample():
    class Broken(Parted):
        def __iter__(self):
            yield from super().__iter__()
            raise labrig.InputError("no more")

    with pytest.raises(labrig.InputError, match=r"^no more\n  while loading sample 8 of Broken$"):
        read(loader(Broken()), 9)


STREAMS = """
    class Parted(torch.utils.data.IterableDataset):
        "The first part is longer than the others."
        def __init__(self, log: str = os.devnull): self.points, self.at = Watched(64, Path(log)), 0
        def __len__(self): return 64
        def part(self):
            info = torch.utils.data.get_worker_info()
            return (info.id, info.num_workers) if info else (0, 1)
        def __iter__(self):
            part, parts = self.part()
            own = [*range(part, 50, parts), *range(50, 64 if part == 0 else 0)]
            for self.at, index in enumerate(own):
                yield self.points[index]

    class ByRank(Parted):
        def part(self): return int(os.environ["RANK"]), 2

    class ByRankAndWorker(Parted):
        def part(self):
            worker, workers = super().part()
            return int(os.environ["RANK"]) * workers + worker, 2 * workers

    class ShuffledByRank(Parted):
        def __iter__(self):
            return (self.points[index] for index in torch.randperm(64).tolist()[int(os.environ["RANK"]) :: 2])

    class ByRankAfterSilence(Parted):
        def __iter__(self):
            return (self.points[index] for index in ([0] * 32 + [*range(32)])[int(os.environ["RANK"]) :: 2])

    class GridWorld(Parted):
        world_size = 8
        def part(self): return 0, self.world_size // 8

    class Seen(Net):
        def forward(self, batch, training=True):
            if training:
                with open(f"{os.environ['RANK']}.seen", "a") as file:
                    print(*batch["index"].tolist(), file=file)
            return super().forward(batch, training)
"""


def test_a_run_whose_validation_shares_the_split_stream_resumes_exactly(stopped_at):
    add_parts(STREAMS)
    words = ["points={class: Parted}", "validation={interval: 3, data_loaders: {dev: {dataset: ^points}}}"]
    words += ["train.data_loader.num_workers=2", "train.epochs=2"]
    straight = train(*words, "tag=straight")
    assert (straight.step, set(column(straight, "count", "dev"))) == (16, {64})
    stopped_at(5, *words)
    folder = train(*words, AUTO, "train.data_loader.num_workers=1").folder
    assert_same_run(straight.folder, folder)
    assert resumed_at(folder) == [5] and "keeps that number" in log(folder)


def test_processes_read_parts_of_a_stream_and_share_a_samplers_batches(project):
    add_parts(STREAMS)
    hard = ["structure.builder.model.norm=true", "train.scheduler.learning_rate=CosineLearningRate"]
    hard += ["points={class: Parted}", "train.epochs=2", "hooks=[Interrupt]"]
    sampled = ["train.data_loader.batch_sampler={class: LengthBatches, key: index, max_tokens: 3000}"]
    by_rank = ["points={class: ByRank, log: by_rank}", "validation.data_loaders.dev.dataset=ByRank"]
    by_rank += ["train.data_loader.split_stream=by_rank", "validation.data_loaders.dev.split_stream=by_rank"]
    both = [
        "points={class: ByRankAndWorker, log: both}",
        "train.data_loader={num_workers: 2, split_stream: by_rank}",
    ]
    together(
        2,
        job(
            "once",
            "points={class: Parted, log: once}",
            "train.epochs=1",
            "structure.builder.model={class: Seen, width: 4}",
        ),
        job("by_rank", *by_rank, "train.epochs=1"),
        job("shuffled", *by_rank, "points={class: ShuffledByRank, log: shuffled}", "train.epochs=1"),
        job("both", *both, "train.epochs=1"),
        job("grid", "points={class: GridWorld}", "train.epochs=1"),
        job("sampled", *sampled),
        job("straight", *hard),
        job("resumed", *hard, stop_at=8),
        job("resumed", *hard, AUTO, stop_at=12),
        job("resumed", *hard, AUTO),
        job("stopped", *hard, stop_at=2),
    )
    for name in ("by_rank", "shuffled"):
        assert sorted(map(int, Path(name).read_text().split())) == list(range(64))
    for name, dry_run_samples in [("once", 16), ("both", 32)]:  # Dry runs load the first samples again.
        loaded = sorted(map(int, Path(name).read_text().split()))
        assert set(loaded) == set(range(64))
        assert [index for index in loaded if index >= dry_run_samples] == list(range(dry_run_samples, 64))
    assert [rows(run(name), "train")[-1]["step"] for name in ("once", "both", "grid")] == [9, 9, 8]
    # The dry runs that settle the loss's weighting come before the nine steps.
    steps = [Path(f"{rank}.seen").read_text().splitlines()[-9:] for rank in range(2)]
    seen = [set(map(int, " ".join(lines).split())) for lines in steps]
    assert seen[0] | seen[1] >= set(range(47)) and {0, 2} <= seen[0] - seen[1]
    assert rows(run("by_rank"), "dev")[-1]["count"] == 64
    assert_same_run(run("straight"), run("resumed"))
    assert resumed_at(run("resumed")) == [8, 12]
    with pytest.raises(labrig.InputError, match="resume the same stream with -g 2"):
        train(*hard, AUTO, "name=stopped")
    alone = train(*sampled).model.state_dict()
    torch.testing.assert_close(
        alone, torch.load(run("sampled") / "model/final")["model"], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(
    "words",
    [
        ["points={class: ByRank}"],
        ["points={class: ByRankAndWorker}", "train.data_loader={num_workers: 2, split_stream: true}"],
        ["validation.data_loaders.dev.dataset=ByRank"],
        ["points={class: ByRankAfterSilence}"],
    ],
    ids=["training", "also by worker", "validation", "equal at first"],
)
def test_a_stream_that_differs_between_processes_stops_the_run_before_its_first_step(project, words):
    add_parts(STREAMS)
    text = together(
        2, job("undeclared", *words, "structure.builder.model={class: Seen, width: 4}"), fails=True
    )
    assert "gives each process other samples" in text and "`split_stream: by_rank`" in text
    assert "keeps its share" not in text and not list(Path().glob("*.seen"))


def test_an_attribute_reaches_the_worker_whatever_its_name():
    class Shifted(IterableDataset):
        tokenizer_shift = 0

        def __iter__(self):
            return iter(range(self.tokenizer_shift, self.tokenizer_shift + 3))

    dataset = Shifted()
    batches = read(loader(dataset, 1), 2, after_step=lambda step: setattr(dataset, "tokenizer_shift", 10))[0]
    assert batches == [[0, 1, 2], [10, 11, 12]]
