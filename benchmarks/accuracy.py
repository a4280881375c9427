"""The reference net's test accuracy on Fashion-MNIST, with default settings, against the peers.

Each run has one thread, and several go at once; on 2 cores all take over an hour. It needs Linux, and installs the
peers in .peers; docs/benchmarks.md has the method. Exits with 1 if a target is missed.
"""

import argparse
import collections
import dataclasses
import json
import statistics
import sys
from pathlib import Path

from arena import ONE_THREAD, Arena
from contenders.jobs import FLOAT_FORMATS, Job
from reference import FRAMEWORKS, show

SEEDS = {"torch": (0, 1, 2), "tensorflow": (0,), "mindspore": (0,)}
WIDTHS = ("float", "8", "4", "2")
# No target rests on these, so they get one seed.
OTHERS = [
    *(Job("torch", "multiquant", setting) for setting in ("ternary", "binary", "dorefa")),
    *(Job("torch", "torch.ao", "8"), Job("tensorflow", "tfmot", "8")),
]
MOST_LOSS_AT_8, LEAST_AT_2, LEAD_AT_2, MOST_GAP = 0.15, 90.8, 1.0, 0.4
MOST_LOSS_IN_FLOAT_FORMATS = 0.5


def measure(args, done):
    """For each (framework, library, setting), the accuracy by seed."""
    entries = [(name, "multiquant", width) for name in FRAMEWORKS for width in (*WIDTHS, *FLOAT_FORMATS)]
    entries += [("torch", "brevitas", "4"), ("torch", "brevitas", "2")]
    jobs = [Job(*entry, seed=seed) for entry in entries for seed in SEEDS[entry[0]]] + OTHERS
    jobs = [job for job in jobs if job.framework in args.frameworks]
    jobs = [job for job in jobs if not args.settings or job.setting in ("float", *args.settings)]
    for job, found in Arena(args.data).ask_all("accuracy", [job for job in jobs if job not in done], **ONE_THREAD):
        done[job] = found
        print(f"{len(done.keys() & jobs)} of {len(jobs)} runs are done", file=sys.stderr)
        if args.resume:
            with args.resume.open("a") as file:
                print(json.dumps([dataclasses.asdict(job), found]), file=file)
    table = collections.defaultdict(list)
    for job in jobs:
        for setting, accuracy in done[job].items():
            table[job.framework, job.library, setting].append(accuracy)
    return table


def least(framework, setting, means):
    brevitas = means.get(("torch", "brevitas", setting))
    if setting in FLOAT_FORMATS:
        return means[framework, "multiquant", "float"] - MOST_LOSS_IN_FLOAT_FORMATS
    if setting == "8":
        return means[framework, "multiquant", "float"] - MOST_LOSS_AT_8
    return max(LEAST_AT_2, (brevitas or 0) + LEAD_AT_2) if setting == "2" else brevitas


def judge(table):
    means = {key: statistics.mean(values) for key, values in table.items()}
    for (framework, library, setting), mean in means.items():
        target = least(framework, setting, means) if library == "multiquant" else None
        runs = ", ".join(f"{value:.2f}" for value in table[framework, library, setting])
        line = f"{framework:11}{library:11}{setting:13}{mean:.2f}  ({runs})"
        yield line + (f"  (at least {target:.2f})" if target else ""), not target or round(mean - target, 6) >= 0
    for width in WIDTHS:
        found = [mean for key, mean in means.items() if key[1:] == ("multiquant", width)]
        if len(found) > 1:
            gap = max(found) - min(found)
            yield f"Between frameworks, {width:6}{gap:.2f}  (at most {MOST_GAP})", round(gap, 6) <= MOST_GAP


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS, help="default: all")
    parser.add_argument("--settings", nargs="+", help="only these, such as 4 or mxfp4, and float")
    parser.add_argument("--data", help="the folder with the IDX files (default: Debian's)")
    parser.add_argument(
        "--resume", type=Path, help="a file that keeps finished runs; delete it after changing the code"
    )
    args = parser.parse_args()
    done = {}
    try:
        if args.resume:
            args.resume.parent.mkdir(parents=True, exist_ok=True)
            args.resume.touch()
            done = {Job(**job): found for job, found in map(json.loads, args.resume.read_text().splitlines())}
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"--resume cannot use {args.resume} ({error}). Give a new file, or one that this script wrote.")
    return show(judge(measure(args, done)))


if __name__ == "__main__":
    sys.exit(main())
