"""`evenstep find-lr`."""

import argparse

from evenstep.commands.command import Command, output_file
from evenstep.errors import UserError, require_at_least, require_at_most


def find_lr(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.reports.page import PAGE, page_text
    from evenstep.reports.report import refuse_to_replace
    from evenstep.runs.dry_run import dry_run
    from evenstep.storage import write_text, writing_output
    from evenstep.tools.lr_range import run_range_test

    require_at_least("--steps", options.steps, 20)
    require_at_most("--steps", options.steps, 100_000)
    if not 0 < options.low < options.high < float("inf"):
        raise UserError("--low must be above 0, and --high above that.")
    if {"-m", "--multirun"} & {*arguments}:
        raise UserError("find-lr tests one config. Leave --multirun out.")
    out = output_file(options.out)
    refuse_to_replace(out, PAGE)
    # One process takes the whole batch, so the rate holds for any number of ranks.
    fixed = [f"schedule.length={options.steps}batches", "launch.nproc=1", "skip_steps=[]"]
    for factory in dry_run([*arguments, *fixed]):
        with factory.torch_switches():
            test = run_range_test(factory, options.low, options.high)
    page = {"title": "evenstep find-lr", "text": test.text(), "plot": test.plot()}
    with writing_output(out):
        write_text(out, page_text(page, "plot_page"))
    print(f"{test.text()}\nThe chart is in {options.out}")
    return 0


COMMAND = Command(
    find_lr,
    "[RUN] [overrides]",
    "Run a range test, and suggest a learning rate.",
    {
        "--steps": {"type": int, "default": 150, "help": "over which the rate rises (150)"},
        "--low": {"type": float, "default": 1e-6, "help": "the first rate (1e-6)"},
        "--high": {"type": float, "default": 10.0, "help": "the last rate (10)"},
        "--out": {"metavar": "FILE", "default": "find-lr.html", "help": "the chart (find-lr.html)"},
    },
)
