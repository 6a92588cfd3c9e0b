"""The metrics for which labrig knows whether a higher or a lower score is better.

This is a documented default. It is printed when it is used, and `mode` overrides it. A name counts only if
all of its words are known, since one more word can reverse it, as in `error_free_rate` or `loss_scale`.
"""

import re
from typing import Literal

Mode = Literal["max", "min"]

# The names are written without separators and capitals, so `cross_entropy` and `CrossEntropy` are both found.
LOWER_IS_BETTER = """
    loss error errors err errorrate mse rmse mae mape smape msle rmsle l1 l2 l1error l2error
    nll negativeloglikelihood crossentropy logloss perplexity ppl bpc bpb bpd kl kldivergence brier ece crps
    wer cer eer editdistance fpr fnr falsepositiverate falsenegativerate fid lpips
    diceloss iouloss focalloss hingeloss huberloss celoss bceloss crossentropyloss nllloss klloss
    mseloss l1loss l2loss reconstructionloss reconstructionerror
""".split()  # noqa: SIM905 - a list would take a line for each name
HIGHER_IS_BETTER = """
    accuracy acc f1 fmeasure fscore hmean precision recall sensitivity specificity exactmatch mcc r2
    auc auroc rocauc auprc ap map iou miou dice jaccard bleu rouge rougel meteor chrf psnr ssim ndcg mrr
    likelihood loglikelihood elbo reward
""".split()  # noqa: SIM905 - a list would take a line for each name
# These words say what a metric is taken over, and never change its direction.
SPLITS_AND_AVERAGES = {
    *("train", "val", "valid", "validation", "dev", "test", "eval"),
    *("mean", "avg", "average", "macro", "micro", "weighted", "top"),
}
LEADING_WORDS = SPLITS_AND_AVERAGES | {
    *("total", "median", "balanced", "absolute", "abs", "relative", "percentage", "squared", "root"),
    *("character", "char", "word", "token", "sequence", "pixel", "classification"),
}
TRAILING_WORDS = SPLITS_AND_AVERAGES | {"score"}


def known_mode(name: str) -> Mode | None:
    """Return `max` if a higher value of the named metric is better, `min` if a lower one is, or else None.

    For example, `val_top5_accuracy` gives `max`, `CrossEntropy` gives `min`, and `loss_scale` gives None.
    """
    # The number in `top5` and `recall@10` is a parameter, and is dropped. Others stay, as in `1-accuracy`.
    name = re.sub(r"(?<=top)[_-]?\d+|@[\d.:]+$", " ", name, flags=re.IGNORECASE)
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\w\s./-]", name)]
    if name.lstrip().startswith("-") or not name.isascii():
        return None
    while words and words[0] in LEADING_WORDS:
        del words[0]
    while words:
        if "".join(words) in LOWER_IS_BETTER:
            return "min"
        if "".join(words) in HIGHER_IS_BETTER:
            return "max"
        last_word = words.pop()
        if not (last_word in TRAILING_WORDS or last_word.isdigit()):  # A number is a class or a threshold.
            break
    return None
