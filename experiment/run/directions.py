"""Whether a higher or a lower score is better, as far as its name tells."""

import re
from typing import Literal

Mode = Literal["max", "min"]

# Any word that ends in one of these, such as `valloss` or `crossentropy`.
LOWER_ENDINGS = ("loss", "error", "perplexity", "entropy", "distance", "divergence", "deviance", "mse")
LOWER = """
    err mae mape smape wmape wape mase msle rmsle rms mre mad medae rae rse sse ssr sad rmsd l1 l2 huber hinge
    pinball quantile crps brier ece nll nlpd ce bce xent ppl bpc bpb bpd bpw kl kld jsd mmd emd wasserstein
    chamfer hausdorff hd assd dist levenshtein hamming fid kid fvd fad lpips dists niqe brisque wer cer ter
    der eer ser mer fpr fnr fdr far frr epe ade fde ate rpe mpjpe nme absrel sqrel silog mcd aic bic cost
    regret residual penalty misclassification miss false latency
""".split()  # noqa: SIM905 - a list would take a line for each
HIGHER = """
    acc accuracy f1 fmeasure fscore hmean precision recall sensitivity specificity auc auroc auprc ap map iou
    miou dice jaccard bleu rouge meteor chrf cider psnr ssim snr sdr r2 mcc kappa ndcg mrr hit hits em match
    pearson spearman correlation corr similarity reward return likelihood elbo ess
""".split()  # noqa: SIM905
NEGATED: dict[str, Mode] = {
    "neg(ative)?_?(log_?)?(likelihood|elbo)": "min",
    "(^|_)neg_(mean_|median_|root_|max_error|log_loss|brier)": "max",  # scikit-learn's scorers
}
PREFIX = re.compile("^(validation|valid|val|dev|test|eval|train|mean|avg|total|top[0-9]+)")


def natural_mode(name: str) -> Mode | None:
    """None if the name tells nothing."""
    # `mIoU` is one word and `valMSE` is two, so it is split both ways.
    parts = re.findall("[a-z0-9]+", name.lower())
    words = [word.lower() for word in re.findall(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)[0-9]*", name)]
    for pattern, mode in NEGATED.items():
        if re.search(pattern, "_".join(words)):
            return mode
    if any(word.endswith(LOWER_ENDINGS) for word in words):  # wherever it stands: `loss_iou` is a loss
        return "min"
    return last_mode(parts) or last_mode(words)


def last_mode(words: list[str]) -> Mode | None:
    telling = [word for word in words if mode_of(word)]
    # In `acc_l2`, that is a layer and not a norm.
    telling = [word for word in telling if word not in ("l1", "l2")] or telling
    return mode_of(telling[-1]) if telling else None


def mode_of(word: str) -> Mode | None:
    bare = PREFIX.sub("", word)
    for form in (word, bare, bare.rstrip("0123456789"), bare.removesuffix("s"), bare.removesuffix("es")):
        if form in LOWER or form.endswith(LOWER_ENDINGS):
            return "min"
        if form in HIGHER:
            return "max"
    return None
