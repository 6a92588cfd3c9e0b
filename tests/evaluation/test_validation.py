from PIL import Image

from tests.support import RUN, add_parts, column, command, rows, same, train, variant, weights


def test_validation_covers_every_loader_changes_no_weight_and_can_be_skipped(project):
    noisy = "structure.builder.model={dropout: 0.5, norm: true}"
    more = train(noisy, "validation={interval: 5, exempt: 50, data_loaders: {other: {dataset: ^points}}}")
    assert (column(more, "step", "other"), more.scores["other"]["count"]) == ([55, 60], 160)
    none = train(noisy, "validation.enabled=false")
    assert none.scores == {}
    assert same(weights(more.folder), weights(none.folder))


def test_the_evaluation_is_of_the_best_checkpoint(project):
    ruin = "{class: PiecewiseConstantLearningRate, boundaries: [59], values: [0.1, 900]}"
    result = train(f"train.scheduler.learning_rate={ruin}", "evaluation=${validation}")
    best = max(row["accuracy"] for row in rows(RUN, "dev")[:3])
    assert result.scores["dev"]["accuracy"] < best == result.evaluation["dev"]["accuracy"]
    assert result.history[-1]["checkpoint"] == "best"


def test_a_model_without_data_plots_and_samples(project):
    add_parts("""
        class Fit(nn.Module):
            def __init__(self):
                super().__init__()
                self.mean = nn.Parameter(torch.zeros(()))
            def forward(self, size, training=True):
                return (torch.randn(size) + 3 - self.mean).square().mean(), None

        class Show:
            def plot(self, model):
                from matplotlib import pyplot
                red = torch.tensor([1.0, 0, 0]).view(3, 1, 1)
                blue, said = np.uint8([[[255, 0, 0]]]), f"{model.mean.item():.0f}"
                return {"../curve": pyplot.figure(), "red": red, "blue": blue, "said": said}
    """)
    variant("""
        structure: {builder: {model: Fit}, measurer: null, visualizer: Show}
        train: {data_loader: {dataset: null, batch_size: 64}, steps: 80, plot_interval: 2 times}
        validation: null
    """)
    result = train(file="variant.yaml")
    assert sorted(path.name for path in (result.folder / "visualize").iterdir()) == ["step_40", "step_80"]
    assert sorted(path.name for path in result.pictures.iterdir()) == [
        "_._curve.png",
        "blue.png",
        "red.png",
        "said.txt",
    ]
    assert [Image.open(result.pictures / f"{name}.png").getpixel((0, 0)) for name in ("red", "blue")] == [
        (255, 0, 0),
        (0, 0, 255),
    ]
    assert "said:\n3" in command("train", "variant.yaml", "--sample").stderr
    assert len(list(result.folder.parent.iterdir())) == 1
