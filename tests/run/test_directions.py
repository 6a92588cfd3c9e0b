import pytest

from experiment.run.directions import natural_mode
from tests.support import RUN, checkpoint, log, train

LOWER = """
    loss val_loss valloss loss_iou dice_loss neg_loss eval-wer valMSE mse@1 RMSE sMAPE l1 L2Error brier_score
    top5err test/CER minADE errors NLLloss negative_log_likelihood false_positive_rate hd95 FID50
"""
HIGHER = (
    "accuracy top1_acc acc_l2 mIoU mAP@0.5 F1 fmeasure negative_recall neg_mean_squared_error log_likelihood"
)


def test_the_direction_is_read_from_the_words_of_a_name():
    expected = dict.fromkeys(LOWER.split(), "min") | dict.fromkeys(HIGHER.split(), "max")
    expected |= dict.fromkeys(["answer", "lossless_ratio", "power", "score"])
    assert {name: natural_mode(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "step", "message"),
    [
        ("val.MAPE", 40, "the lowest dev/val.MAPE\n"),
        ("score", 20, "the highest dev/score; its name does not tell"),
    ],
)
def test_best_follows_that_direction_and_says_so(project, name, step, message):
    train(f"structure.measurer={{class: Scripted, scores: [3, 1, 2], name: {name}}}")
    assert checkpoint(RUN / "model/best")["progress"]["step"] == step
    assert f"`best` follows {message}" in log()
