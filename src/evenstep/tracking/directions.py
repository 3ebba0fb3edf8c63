"""Which way a metric is better, where its name leaves no doubt."""

import re
from typing import Literal

Mode = Literal["min", "max"]

_LOWER = re.compile(
    r"\w*loss|\w*error|err|perplexity|ppl|nll|bpb|bpc|bits per \w+|cross ?entropy|b?ce|kl|brier"
    r"|mae|s?mape|r?mse|rmsle|ece|eer|wer|cer|fid|kid|frechet|lpips|l[12]|hd95"
)
_HIGHER = re.compile(
    r"\w*accuracy|acc\d*|top\d+|f1|precision|recall|auc|auroc|auprc|m?ap\d*|m?iou|dice|mcc|r2"
    r"|bleu|rouge\w*|exact match|psnr|ssim|ndcg|mrr"
)
_QUALIFIER = re.compile(r"( (at|top|\d+|top\d+|k|macro|micro|mean|score|rate|div|divergence))+$")
_INVERTED = re.compile(r"\b(neg|negative|negated|minus|inv|inverse|delta|gap)\b")


def known_mode(metric: str) -> Mode | None:
    """By the name's last words, so `dice_loss` is a loss, and `loss_scale` is unknown."""
    name = " ".join(re.findall(r"[a-z0-9]+", metric.rpartition("/")[2].lower()))
    if _INVERTED.search(name):
        return None
    for words in (name.split(), _QUALIFIER.sub("", name).split()):
        for ending in (" ".join(words[start:]) for start in range(len(words))):
            if _LOWER.fullmatch(ending):
                return "min"
            if _HIGHER.fullmatch(ending):
                return "max"
    return None
