"""Measures evenstep beside its peers: `make bench`, or `make bench ARGS="photos --plot x.png"`."""

import argparse
import warnings
from pathlib import Path

import in_train
import language
import large
import loading
import remote
import scaling
import stepping
import text
import verdicts
from measuring import plot

BENCHMARKS = {
    "small": loading.small_images,
    "photos": loading.photos,
    "train": in_train.photos,
    "workers": loading.workers,
    "epochs": loading.epoch_starts,
    "step": stepping.one_layer,
    "losses": stepping.loss_record,
    "ddp": stepping.two_ranks,
    "exact": stepping.exact,
    "batch_loss": stepping.batch_loss,
    "tokens": text.rows_of_tokens,
    "trainer": text.against_trainer,
    "vocabulary": language.large_vocabulary,
    "sft": language.sft,
    "into_shards": language.into_shards,
    "lanes": text.lanes,
    "fsdp": large.fsdp,
    "saves": large.saves,
    "remote": remote.photos,
    "samplers": scaling.samplers,
    "memory": scaling.memory,
    "resume": scaling.resume,
    "starts": scaling.starts,
    "pruning": scaling.pruning,
    "profile": verdicts.profile,
    "accuracy": verdicts.accuracy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="draws `small` and `photos`")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    warnings.simplefilter("ignore")  # the peers' advice on worker counts
    results = {name: BENCHMARKS[name](options.rounds) for name in options.names or BENCHMARKS}
    if options.plot:
        plot([results[name] for name in ("small", "photos") if name in results], options.plot)


if __name__ == "__main__":
    main()
