"""shardfit beside Accelerate, hand-written FSDP2, transformers' distributed loading and DeepSpeed, on the same work.

Rows: 1 host memory, 2 load time, 3 bytes read, 4 zero3 step, 5 replicate step, 6 start to exit, 7 commands, 8 growth,
9 offloaded step, 10 Trainer step, 11 find_unused_parameters, 12 accumulated batches, 13 generate,
14 a pipeline's token.
The exit code is 1 if a run failed or a peer's results differ from shardfit's. A missed target is not a failure.
"""

import argparse
import sys
import time
from pathlib import Path

from checkpoints import FOLDER, SIZES
from harness import readings, setup, sides, table, trials
from harness.cases import ROWS

BUILD = FOLDER.parent
DEEPSPEED_HELP = "where `pip install --target` put it; no other side gets it on its path (default: build/deepspeed)"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--rows", nargs="+", type=int, choices=table.NUMBERS, default=table.NUMBERS, help="(default: all)")
    add("--cases", nargs="+", choices=ROWS, default=list(ROWS), help="of row 1 (default: all)")
    add("--sides", nargs="+", choices=sides.NAMES, default=list(sides.NAMES), help="(default: all)")
    add("--rounds", type=positive, metavar="N", help="(default: 3, or 1 with --quick)")
    add("--memory-rounds", type=positive, default=1, metavar="N", help="of those, how many run row 1 (default: 1)")
    add("--ranks", type=positive, metavar="N", help="(default: 4 in rows 1 to 3, else one per core or GPU)")
    add("--cpu", action="store_true", help="use CPU ranks even if there are GPUs")
    add("--quick", action="store_true", help="tiny checkpoints: this tries the harness, and its ratios mean little")
    add("--step-model", choices=SIZES, help="of rows 4 and 5 (default: shallow, or medium on GPUs)")
    add("--step-batch", type=positive, metavar="N", help="sequences per rank and step (default: 4, or 16 on GPUs)")
    add("--warm-pages", action="store_true", help="before row 2, touch and free memory, which a VM may have given up")
    add("--peer-cap", type=positive, default=14000, metavar="MIB", help="where a peer is killed (default: 14000)")
    add("--timeout", type=positive, default=900, metavar="SECONDS", help="for one launch (default: 900)")
    add("--deepspeed", type=Path, default=BUILD / "deepspeed", metavar="DIR", help=DEEPSPEED_HELP)
    add("--json", type=Path, metavar="FILE", help="for the raw readings (default: a new file in build/bench)")
    add("--report", nargs="+", type=Path, metavar="FILE", help="run nothing: print the table from files of --json")
    return parser.parse_args(arguments)


def run(options):
    settings = setup.from_options(options)
    chosen = [side for side in sides.NAMES if side in options.sides]
    missing = [side for side in chosen if not sides.is_installed(side, settings)]
    chosen = [side for side in chosen if side not in missing]
    for side in missing:
        print(f"{sides.NAMES[side]} is not installed in {settings.deepspeed}, and is skipped.", file=sys.stderr)
    record = readings.RunRecord([setup.describe(settings, chosen)], missing)
    path = options.json or BUILD / time.strftime("bench/%Y%m%d-%H%M%S.json")
    record.save(path)
    sides.compile_ours()
    print(f"The readings go to {path}.", file=sys.stderr)
    for number in range(options.rounds or (1 if options.quick else 3)):
        rows = {row for row in options.rows if row != 1 or number < options.memory_rounds}
        for group in filter(None, trials.groups(rows, options.cases, chosen, settings)):
            first = number % len(group)  # so that no side always runs first
            for trial in group[first:] + group[:first]:
                record.readings.append(reading := trial())
                print(f"round {number + 1}: {reading}", file=sys.stderr, flush=True)
                record.save(path)
    return record


def main(arguments=None):
    options = parse(arguments)
    try:
        record = readings.load(options.report) if options.report else run(options)
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130
    print(table.render(record, options.rows))
    return 0 if record.is_sound() else 1


if __name__ == "__main__":
    sys.exit(main())
