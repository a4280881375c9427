"""Training steps against the same net written natively in float, and against the peers.

    python benchmarks/training.py speed     time for a step; the contenders take turns
    python benchmarks/training.py memory    peak memory of a step, and its growth over 2,000 steps
    python benchmarks/training.py scaling   time and memory at ten times the batch, the depth and the data set

Options go after the run's name. Each run takes some minutes. It needs Linux and Fashion-MNIST, and installs
the peers in .peers; docs/benchmarks.md has the method. Exits with 1 if a target is missed.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
from arena import ONE_THREAD, Arena
from contenders.jobs import Job
from reference import FRAMEWORKS, show

NETS = ["reference", "depthwise", "mlp"]
PEERS = {"torch": [("torch.ao", "8"), ("brevitas", "4")], "tensorflow": [("tfmot", "8")], "mindspore": []}
MOST_TIME = {"float": 1.05, "8": 1.25, "4": 1.4}
MOST_FLOAT_TIME_ON_MINDSPORE, MOST_MEMORY, MOST_GROWTH_MIB, MOST_AT_TEN_TIMES = 1.15, 1.25, 5.0, 12.5
LARGE_BATCH = 1280


def field(framework, settings, **options):
    """The native float job, ours, and the peers'."""
    entries = [("native", "float"), *(("multiquant", setting) for setting in settings), *PEERS[framework]]
    return [Job(framework, library, setting, **options) for library, setting in entries]


def peers_of(job, figures):
    """The figures of the peers at a job's width or, if it has none, of all."""
    peers = {
        other: figure for other, figure in figures.items() if (other.library, other.setting) in PEERS[job.framework]
    }
    return [figure for other, figure in peers.items() if other.setting == job.setting] or list(peers.values())


def most_time(job, ratios):
    if job.library != "multiquant" or (job.setting == "float" and job.net != "reference"):
        return None
    if job.net != "reference" or (job.framework, job.setting) == ("tensorflow", "8"):
        return min(peers_of(job, ratios), default=None)
    return (
        MOST_FLOAT_TIME_ON_MINDSPORE
        if (job.framework, job.setting) == ("mindspore", "float")
        else MOST_TIME[job.setting]
    )


def judged(job, text, figure, most):
    line = f"{job.framework:11}{job.net:11}{job.library:11}{job.setting:6}{text}"
    return line + ("" if most is None else f"  (at most {most:.2f})"), most is None or figure <= most


def speed(arena, args, record):
    for framework in args.frameworks:
        for net in args.nets or NETS:
            jobs = field(framework, MOST_TIME, net=net)
            times = arena.step_times(jobs, args.rounds)
            quartiles = dict(zip(jobs, np.percentile(times / times[:, :1], [25, 50, 75], axis=0).T, strict=True))
            for job, seconds in zip(jobs, np.median(times, 0), strict=True):
                low, ratio, high = quartiles[job]
                record(job, milliseconds=1000 * seconds, quartiles=[low, ratio, high])
                most = most_time(job, {other: values[1] for other, values in quartiles.items()})
                yield judged(
                    job, f"{1000 * seconds:7.2f} ms  {ratio:5.2f}, quartiles {low:.2f} to {high:.2f}", ratio, most
                )


def memory(arena, args, record):
    for framework in args.frameworks:
        for net in args.nets or NETS[:1]:
            jobs = field(framework, ("8", "4"), net=net, batch_size=LARGE_BATCH, images=6 * LARGE_BATCH)
            peaks = dict(arena.ask_all("peak", jobs))
            ratios = {job: peak / peaks[jobs[0]] for job, peak in peaks.items()}
            least_peer = min((ratios[job] for job in jobs[3:]), default=MOST_MEMORY)
            for job, ratio in ratios.items():
                record(job, mebibytes=peaks[job], ratio=ratio)
                most = min(MOST_MEMORY, least_peer) if job.library == "multiquant" else None
                yield judged(job, f"{peaks[job]:7.0f} MiB {ratio:5.2f}", ratio, most)
    jobs = [Job(framework, "multiquant", "4", "2 blocks", batch_size=24, images=4800) for framework in args.frameworks]
    for job, (early, late) in arena.ask_all("growth", jobs, **ONE_THREAD):
        record(job, growth=late - early)
        yield judged(job, f"{late - early:+7.1f} MiB over 2,000 steps", late - early, MOST_GROWTH_MIB)


def scaling(arena, args, record):
    for framework in args.frameworks:
        base = Job(framework, "multiquant", "8", "2 blocks", images=6000)
        larger = {
            "batch": dataclasses.replace(base, batch_size=LARGE_BATCH, images=4 * LARGE_BATCH),
            "depth": dataclasses.replace(base, net="20 blocks"),
            "data set": dataclasses.replace(base, images=60_000),
        }
        jobs = [base, *larger.values()]
        times, peaks = arena.step_times(jobs, max(3, args.rounds // 5)), dict(arena.ask_all("peak", jobs, **ONE_THREAD))
        for (name, job), time in zip(larger.items(), np.median(times / times[:, :1], 0)[1:], strict=True):
            time, space = time * (10 if name == "data set" else 1), peaks[job] / peaks[base]  # an epoch's time
            record(job, grown=name, time=time, memory=space)
            text = f"10 times the {name}: time {time:5.1f}, memory {space:5.1f}"
            yield judged(job, text, max(time, space), MOST_AT_TEN_TIMES)


def main():
    runs = {run.__name__: run for run in (speed, memory, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS, help="default: all")
    parser.add_argument("--nets", nargs="+", choices=NETS, help="default: all for speed, the first for memory")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender (default: 15)")
    parser.add_argument(
        "--device", choices=("cpu", "gpu"), default="cpu", help="for speed; on a GPU, install the peers yourself"
    )
    parser.add_argument("--data", help="the folder with the IDX files (default: Debian's)")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    args, rows = parser.parse_args(), []
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    if args.device == "gpu" and args.run != "speed":
        parser.error(f"{args.run} measures the host's memory, so it takes only --device cpu")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    arena = Arena(args.data, args.device)
    status = show(runs[args.run](arena, args, lambda job, **found: rows.append(dataclasses.asdict(job) | found)))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    return status


if __name__ == "__main__":
    sys.exit(main())
