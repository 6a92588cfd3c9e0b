import itertools
import logging
import random

import datasets
import numpy as np
import pytest
import torch

import labrig
from data.loading.loader import DataLoader
from data.loading.sampler import Position
from experiment.migrations.streams import upgrade_stream_state
from tests.data.support import read, through_file, warnings
from tests.support import AUTO, add_parts, assert_same_run, column, resumed_at, train

SIZE = 14


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)


def feed_of(dataset, training=True, batch_size=3):
    return DataLoader(dataset=dataset, batch_size=batch_size, drop_last=False, collect_fn=list).feed(
        0, training
    )


def run(dataset, steps, saved=None, hook=lambda dataset, step: None):
    """The batches up to that step, and what a checkpoint after each would hold."""
    feed, contents, checkpoints = feed_of(dataset), [], []
    first, position, state = saved or (0, Position(), None)
    if saved:
        feed.load_state_dict(state)
    for step, batch in zip(range(first + 1, steps + 1), feed.all_epochs(position), strict=False):
        contents.append(batch.content)
        hook(dataset, step)
        batch = feed.read_ahead(batch)
        checkpoints.append((step, batch.after, through_file(feed.state_at(feed.snapshot()))))
    return contents, checkpoints


def assert_resumes_anywhere(make, caplog, steps=17, **options):
    straight, checkpoints = run(make(), steps, **options)
    assert checkpoints[-1][1].epoch >= 2
    for saved in checkpoints[:-1]:
        resumed, later = run(make(), steps, saved, **options)
        assert resumed == straight[saved[0] :], f"resumed at step {saved[0]}"
        if saved[0] % 5 == 2 and len(later) > 6:
            assert run(make(), steps, later[5], **options)[0] == straight[saved[0] + 6 :]
    assert not warnings(caplog)
    return straight


def rows(shards):
    for shard in shards:
        yield from ({"id": 100 * shard + index} for index in range(4))


def generated():
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})


def table():
    return datasets.Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(num_shards=3)


class Forwarding:
    def __init__(self):
        self.inner = table().shuffle(seed=0, buffer_size=4)

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


HUGGING_FACE = {
    "generated": generated,
    "shuffled": lambda: generated().shuffle(seed=0, buffer_size=6),
    "mapped": lambda: table().map(lambda row: {"noise": random.random()}),
    "batched": lambda: table().map(lambda many: {"id": many["id"][::-1]}, batched=True, batch_size=4),
    "filtered": lambda: generated().filter(lambda row: row["id"] % 3),
    "interleaved": lambda: datasets.interleave_datasets(
        [table(), table().shuffle(seed=1, buffer_size=4)], [0.7, 0.3], seed=0
    ).take(SIZE),
    "sharded": lambda: generated().shard(2, 1).shuffle(seed=0, buffer_size=3),
    "skipped": lambda: generated().shuffle(seed=0, buffer_size=6).skip(2),
    "wrapped": Forwarding,
}


@pytest.mark.parametrize("kind", HUGGING_FACE)
def test_a_hugging_face_stream_resumes_at_any_step(kind, caplog):
    caplog.set_level(logging.INFO, "labrig")
    assert_resumes_anywhere(HUGGING_FACE[kind], caplog, steps=13)
    assert "replaying 3 samples of epoch 1" in caplog.text
    assert "replaying epoch" not in caplog.text


def test_a_shuffled_hugging_face_stream_has_a_new_order_each_epoch():
    ids = [row["id"] for batch in run(HUGGING_FACE["shuffled"](), 12)[0] for row in batch]
    assert ids[:16] != ids[16:]
    assert sorted(ids[:16]) == sorted(ids[16:])


def test_the_bare_state_of_an_earlier_release_is_not_trusted():
    dataset = HUGGING_FACE["shuffled"]()
    list(itertools.islice(dataset, 6))
    state = upgrade_stream_state(dataset.state_dict(), is_bare=True)
    resumed = run(HUGGING_FACE["shuffled"](), 14, (2, Position(0, 6), state))[0]
    assert resumed == run(HUGGING_FACE["shuffled"](), 14)[0][2:]


class Cursor:
    at, scale = 0, 1

    def __iter__(self):
        while self.at < SIZE:
            self.at += 1
            yield self.at * self.scale
        self.at = 0


class Seekable(Cursor):
    def state_dict(self):
        return {"at": self.at, "scale": self.scale}

    def load_state_dict(self, state):
        self.at, self.scale = state["at"], state["scale"]


class Sticky:
    start = at = 0

    def __iter__(self):
        for self.at in range(self.start + 1, SIZE + 1):  # noqa: B020
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class LoadsOnce(Sticky):
    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, SIZE + 1):
            yield self.at


class LosesBuffer(Seekable):
    def __iter__(self):
        source = super().__iter__()
        while buffer := list(itertools.islice(source, 5)):
            yield from reversed(buffer)
            if len(buffer) < 5:
                return


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class ShufflesInPlace:
    def __init__(self):
        self.items = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(SIZE).tolist())


class Endless:
    def __init__(self):
        self.source = (number for number in itertools.count())

    def __iter__(self):
        return itertools.islice(self.source, SIZE)


class ByEpoch(Seekable):
    def set_epoch(self, epoch):
        self.at, self.scale = 0, epoch + 1


OWN = [Cursor, Seekable, Sticky, LoadsOnce, LosesBuffer, ShufflesInPlace, OwnGenerator, Endless, ByEpoch]


@pytest.mark.parametrize("make", [*OWN, lambda: Wrapper(Seekable())])
def test_a_stream_resumes_at_any_step_whatever_its_state_is_worth(make, caplog):
    assert_resumes_anywhere(make, caplog)


def test_a_sound_state_spares_the_replay(caplog):
    caplog.set_level(logging.INFO, "labrig")
    assert_resumes_anywhere(Seekable, caplog)
    assert "replaying" not in caplog.text


def test_a_change_by_a_hook_survives_a_resume(caplog):
    def rescale(dataset, step):
        if step in (2, 5, 9):
            dataset.scale += 1

    assert assert_resumes_anywhere(Seekable, caplog, hook=rescale)[-2] == [4, 8, 12]


def test_a_stream_that_cannot_be_repeated_says_so(caplog):
    saved = run(Wrapper(range(SIZE)), 2)[1][-1]
    run(Wrapper(range(1, SIZE)), 3, saved)
    assert "differs from a straight one" in warnings(caplog)[0]


def test_stop_iteration_in_a_mapped_function_is_an_error():
    class Mapped:
        def __iter__(self):
            return map(lambda index: next(one for one in range(7) if one == index), range(SIZE))  # noqa: C417

    with pytest.raises(RuntimeError, match="raised StopIteration\nwhile loading sample 7 of Mapped"):
        run(Mapped(), 5)


def test_a_stream_that_ends_short_of_its_length_is_told_once(caplog):
    class Short(Cursor):
        def __len__(self):
            return 20

    run(Short(), 12)
    assert [one.split(";")[0] for one in warnings(caplog)] == [
        "Short ended after 14 samples, but its `len` is 20"
    ]


@pytest.mark.parametrize("size", [SIZE, 20])
def test_a_validation_stream_that_is_used_up_is_refused(size):
    dataset = Endless()
    dataset.source = iter(range(size))
    feed = feed_of(dataset, training=False)
    list(feed.first_epoch())
    with pytest.raises(labrig.InputError, match="its __iter__ must start"):
        list(feed.first_epoch())


def interleave(training, validation, every):
    """The batches of three epochs of training, and the samples of each validation among them."""
    feed, other = feed_of(training), feed_of(validation, training=False)
    other.training, batches, passes = feed, [], []
    for step, batch in zip(range(1, 16), feed.all_epochs(Position()), strict=False):
        batches.append(feed.read_ahead(batch).content)
        if step % every == 0:
            passes.append([sample for one in other.first_epoch() for sample in one.content])
    return batches, passes


@pytest.mark.parametrize("make", [Cursor, Seekable, Endless, OwnGenerator, lambda: iter(range(99))])
@pytest.mark.parametrize("wrap", [Wrapper, lambda dataset: dataset])
def test_sharing_a_stream_that_has_one_place_is_refused(make, wrap):
    dataset = make()
    with pytest.raises(labrig.InputError, match="training and validation read one stream"):
        interleave(wrap(dataset), wrap(dataset), every=2)


@pytest.mark.parametrize(
    ("make", "every"),
    [(Seekable, 5), (ByEpoch, 5), (LoadsOnce, 5), (lambda: Wrapper(range(SIZE)), 2)]
    + [(make, 2) for make in HUGGING_FACE.values()],
)
def test_other_sharing_changes_nothing(make, every):
    dataset = make()
    assert interleave(dataset, dataset, every) == interleave(make(), make(), every)


def test_passes_over_an_interleaved_stream_do_not_race():
    make = HUGGING_FACE["interleaved"]
    apart = interleave(make(), make(), every=2)
    for dataset in (make() for _ in range(8)):
        assert interleave(dataset, dataset, every=2) == apart


def test_a_run_on_a_hugging_face_stream_resumes_exactly(stopped_at):
    add_parts("""
        def hub():
            import datasets
            points = Points(40)
            table = datasets.Dataset.from_dict({"x": points.x.tolist(), "y": points.y.tolist()})
            return table.to_iterable_dataset(2).shuffle(seed=0, buffer_size=16).with_format("torch")
    """)
    words = [
        "train.data_loader.dataset=hub",
        "validation.data_loaders.dev.dataset=hub",
        "validation.interval=4",
    ]
    straight = train(*words, "tag=straight")
    assert set(column(straight, "count", "dev")) == {40}
    for step in (3, 5, 7):
        stopped_at(step, *words, AUTO)
    folder = train(*words, AUTO).folder
    assert_same_run(straight.folder, folder)
    assert resumed_at(folder) == [3, 5, 7]


def test_a_run_refuses_one_cursor_for_training_and_validation(project):
    add_parts("""
        class Flow:
            def __init__(self, size: int): self.points, self.at = Points(size), 0
            def __iter__(self):
                while self.at < len(self.points):
                    self.at += 1
                    yield self.points[self.at - 1]
                self.at = 0
    """)
    with pytest.raises(labrig.InputError, match=r"only one place \(Flow.at\)"):
        train(
            "points={class: Flow, size: 80}",
            "validation.data_loaders.dev.dataset=^points",
            "validation.interval=3",
        )


def test_a_shared_stream_is_refused_also_if_its_position_moves_along_with_an_object():
    class Keeping:
        def __iter__(self):
            self.at = 0
            while self.at < SIZE:
                self.at, self.current = self.at + 1, [self.at]
                yield self.current

    loader = DataLoader(dataset=Keeping(), batch_size=3, collect_fn=list)
    training = loader.feed(0, True)
    batches = training.all_epochs(Position())
    training.read_ahead(next(batches))
    with pytest.raises(labrig.InputError, match=r"only one place \(Keeping\.at\)"):
        list(loader.feed(0, False, training_feed=training).first_epoch())


SCALE = 1


class Scaled(torch.utils.data.IterableDataset):
    offset = 0

    def __iter__(self):
        return (SCALE * number + self.offset for number in range(3))


def test_a_spawned_worker_gets_the_variables_that_were_set_before_it_started(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 10)
    monkeypatch.setattr(Scaled, "offset", 5)
    loader = DataLoader(dataset=Scaled(), batch_size=3, collect_fn=list, num_workers=1, start_method="spawn")
    assert read(loader, 1)[0] == [[5, 15, 25]]
