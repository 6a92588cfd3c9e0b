import pytest

import labrig
from data.loading.loader import DataLoader
from data.loading.several import MixedLoaders, ZippedLoaders
from tests.data.support import FirstOfTwo, assert_resumes, flat, read
from tests.support import AUTO, add_parts, assert_same_run, command, only_mistake, resumed_at, train, variant

MIXED = """
    train:
      data_loader:
        class: MixedLoaders
        loaders:
          many: {dataset: ^points, batch_size: 32}
          few: {dataset: {class: NoisyPoints, size: 12}, batch_size: 4, sampler: RandomSampler}
        weights: {many: 1, few: 2}
      accumulate: 2
      scheduler: {learning_rate: CosineLearningRate}
"""


class Letters:
    def __iter__(self):
        return iter("abcd")


def loaders(stream=False):
    return {
        "numbers": DataLoader(dataset=list(range(9)), batch_size=3, collect_fn=list),
        "letters": DataLoader(dataset=Letters() if stream else "abcd", batch_size=2, collect_fn=list),
    }


@pytest.mark.parametrize("stream", [False, True])
def test_zipped_loaders_cycle_the_shorter_and_resume_anywhere(stream, caplog):
    epochs = assert_resumes(lambda: ZippedLoaders(loaders=loaders(stream)), 9, caplog)
    assert [sorted(flat(batch["numbers"] for batch in epoch)) for epoch in epochs] == [list(range(9))] * 3
    assert sorted(flat(batch["letters"] for batch in flat(epochs)[:4])) == list("aabbccdd")
    shortest = assert_resumes(lambda: ZippedLoaders(loaders=loaders(stream), length="shortest"), 3, caplog)
    assert len(shortest[0]) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_mixed_loaders_follow_their_weights_and_resume_anywhere(stream, caplog):
    def make():
        return MixedLoaders(loaders=loaders(stream), weights={"numbers": 1, "letters": 3}, named=True)

    assert assert_resumes(make, 24, caplog)
    batches = read(make(), 400)[0]
    numbers = flat(batch["numbers"] for batch in batches if "numbers" in batch)
    assert 75 < len(numbers) / 3 < 125
    assert sorted(numbers[9:18]) == list(range(9)) and numbers[:9] != numbers[9:18]


def test_a_stream_needs_a_weight_and_a_loader_of_its_own():
    with pytest.raises(labrig.InputError, match="`letters` has no length to weight it by"):
        read(MixedLoaders(loaders=loaders(stream=True)), 1)
    with pytest.raises(labrig.InputError, match="share a dataset"):
        read(ZippedLoaders(loaders=dict.fromkeys("ab", loaders(stream=True)["letters"])), 1)


def test_a_run_on_mixed_loaders_resumes_exactly_with_other_workers(stopped_at):
    file = variant(MIXED)
    straight = train("tag=straight", file=file)
    stopped_at(5, file=file)
    folder = train(AUTO, "train.data_loader.num_workers=1", file=file).folder
    assert_same_run(straight.folder, folder)
    assert (straight.step, resumed_at(folder)) == (12, [5])
    assert "few: 12 samples, all loaded" in command("check", file, "--data").stdout


def test_a_model_gets_zipped_batches_by_name(project):
    add_parts("""
        class Both(Net):
            def forward(self, batch, training=True):
                assert (len(batch["many"]["x"]), len(batch["few"]["x"])) == (32, 4)
                return super().forward(batch["many"])[0] + super().forward(batch["few"])[0], None
    """)
    file = variant(MIXED.replace("Mixed", "Zipped").replace("weights: {many: 1, few: 2}", ""))
    assert train("structure.builder.model={class: Both, width: 4}", "validation=null", file=file).step == 9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("few: 2", "fwe: 2", "did you mean `few`"),
        (", few: 2", "", "`few` has no weight"),
        ("dataset: ^points, ", "", "`many` has no `dataset`"),
        ("data_loader:", "data_loaders:", "class: MixedLoaders"),
    ],
)
def test_mistakes_in_several_loaders_are_told(project, old, new, message):
    assert message in only_mistake(variant(MIXED.replace(old, new)))


def test_zipped_batches_that_the_processes_would_share_unequally_are_refused():
    def feed(*sizes):
        named = {
            f"of_{place}": DataLoader(dataset=range(8), batch_size=size) for place, size in enumerate(sizes)
        }
        return ZippedLoaders(loaders=named).feed(0, True, peers=FirstOfTwo())

    assert feed(2, 4).samples == 4 and feed(3, 3).samples == 2
    with pytest.raises(labrig.InputError, match=r"`loaders\.of_1\.batch_size` a multiple of 2"):
        feed(4, 3)
