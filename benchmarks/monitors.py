"""The output monitors on real generations, clean and with damaged KV: detections, false alarms, and time taken.

    python benchmarks/monitors.py [--folder PATH] [--sets calibration clean damaged] [--time-only]

Generating takes about half an hour of one core. With --folder the generations are kept there, and a later run
generates only those that are missing. Processes can share a folder if each has its own --sets.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from monitors_generate import DAMAGE, generate
from transformers import AutoTokenizer

from kvfence.monitors import MONITORS, PUBLISHED, Calibrator, Monitors, TooLittleTraffic, token_bytes

SETS = ("calibration", "clean", "damaged")
WHOLE = "whole prompt, another request's"
MAX_FALSE_ALARMS, MIN_DETECTED = 0.01, 0.5


def interval(hits, count):
    """Clopper and Pearson's 95% interval."""

    def upper(hits):
        low, high = 0, 1
        for _ in range(30):
            p = (low + high) / 2
            at_most = sum(math.comb(count, k) * p**k * (1 - p) ** (count - k) for k in range(hits + 1))
            low, high = (p, high) if at_most > 0.025 else (low, p)
        return high

    return f"{hits} of {count} ({100 * (1 - upper(count - hits)):.1f}-{100 * upper(hits):.1f}%)"


def calibrate(records, rate):
    calibrator = Calibrator(rate)
    for record in records:
        calibrator.add(record["prompt"], record["steps"])
    return calibrator.calibration()


def detections(monitors, record):
    """Tokens to the first alarm of each monitor that trips, and of any."""
    watch = monitors.watch(record["prompt"])
    for tokens, num_drafted in record["steps"]:
        watch.feed(tokens, num_drafted)
    found = {name: alarm.num_tokens for name, alarm in watch.alarms.items()}
    return {**found, "any": min(found.values())} if found else {}


def output(record):
    return [token for tokens, _ in record["steps"] for token in tokens]


def table(title, head, rows):
    print(f"\n{title}\n")
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def detection_table(title, groups, columns):
    def cell(records, monitors, name):
        tokens = [found[name] for record in records if name in (found := detections(monitors, record))]
        return f"{len(tokens)} ({statistics.median(tokens):g})" if tokens else 0

    rows = [[kind, len(group), *(cell(group, *each) for each in columns.values())] for kind, group in groups.items()]
    table(f"{title}: requests that tripped (median tokens to the alarm)", ["Damage", "Requests", *columns], rows)


def describe(groups):
    healthy, rows = {tuple(record["prompt"]): output(record) for record in groups["none"]}, []
    for kind, records in groups.items():
        steps = [tokens for record in records for tokens, num_drafted in record["steps"] if num_drafted]
        share = statistics.mean(record["num_damaged"] / len(record["prompt"]) for record in records)
        changed = sum(output(record) != healthy[tuple(record["prompt"])] for record in records)
        length = statistics.median(len(output(record)) for record in records)
        rows.append(
            [kind, len(records), f"{share:.0%}", changed, f"{length:g}", f"{statistics.mean(map(len, steps)):.2f}"]
        )
    head = ["Damage", "Requests", "Share of prompt", "Output changed", "Median tokens", "Accept length"]
    table("The generations", head, rows)


def score(sets, pieces):
    clean = sets["clean"]
    groups = {"none": clean} | {kind: [r for r in sets["damaged"] if r["damage"] == kind] for kind in DAMAGE}
    describe(groups)
    calibration = calibrate(sets["calibration"], MAX_FALSE_ALARMS)
    print(f"\n{calibration}")
    default = Monitors(pieces, calibration)
    detection_table("Calibrated to 1%", groups, {name: (default, name) for name in (*MONITORS, "any")})
    others = {
        "calibrated to 5%": calibrate(sets["calibration"], 0.05),
        "published": PUBLISHED,
        "published, from 32 tokens": replace(PUBLISHED, after_tokens=32),
    }
    columns = {
        f"{title}: {side}": (Monitors(acceptance=limits, max_repeated_tokens=None), f"{side}_acceptance")
        for title, limits in others.items()
        for side in ("low", "high")
    }
    detection_table("Other limits on acceptance", groups, columns)

    found = {kind: [detections(default, record) for record in records] for kind, records in groups.items()}
    rows = [[name, interval(sum(name in each for each in found["none"]), len(clean))] for name in (*MONITORS, "any")]
    table("False alarms", ["Monitor", "Clean requests (95% interval)"], rows)
    for name, monitors in (("clean", default), ("calibration", Monitors(pieces))):  # the rules are not calibrated
        causes = Counter((each, r["task"]) for r in sets[name] for each in detections(monitors, r) if each != "any")
        print(f"\nAlarms on the {len(sets[name])} {name} requests, by monitor and task: {dict(causes)}")
    false_alarms, caught = sum(map(bool, found["none"])), sum(map(bool, found[WHOLE]))
    for target, hits, count, met in (
        ("at most 1% false alarms", false_alarms, len(clean), false_alarms <= MAX_FALSE_ALARMS * len(clean)),
        (f"half of '{WHOLE}' detected", caught, len(found[WHOLE]), caught >= MIN_DETECTED * len(found[WHOLE])),
    ):
        print(f"Target, {target}: {'met' if met else 'MISSED'}, {interval(hits, count)}")


def median_s(run):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_monitors(tokenizer, pieces):
    """The text is this project's source, in steps of three tokens."""
    source = "".join(path.read_text() for path in sorted(Path(__file__).parent.parent.glob("[hkst]*/**/*.py")))
    tokens = tokenizer.backend_tokenizer.encode(source).ids
    thai = tokenizer.backend_tokenizer.encode("ส").ids
    steps = [(tokens[start : start + 3], 3) for start in range(0, 9000, 3)]
    limits = calibrate([{"prompt": [0], "steps": steps[:10]}] * 30, 0.5)
    kinds = {
        "acceptance": Monitors(acceptance=limits, max_repeated_tokens=None),
        "repetition": Monitors(),
        "script": Monitors(pieces, max_repeated_tokens=None),
        "all": Monitors(pieces, limits),
    }
    rows = []
    for name, monitors in kinds.items():
        for prompt in (tokens[-1000:], tokens[-120_000:]):
            watch = monitors.watch(prompt)
            set_up_s = median_s(lambda monitors=monitors, prompt=prompt: monitors.watch(prompt))
            feed_s = median_s(lambda watch=watch: [watch.feed(*step) for step in steps])
            read_s = median_s(lambda monitors=monitors, prompt=prompt: monitors.watch(prompt).feed(thai))
            figures = (set_up_s * 1e3, read_s * 1e3, feed_s / 9000 * 1e6)
            rows.append([name, len(prompt), *(f"{figure:.2f}" for figure in figures)])
    table("Time", ["Monitors", "Prompt tokens", "Set-up (ms)", "With a Thai letter (ms)", "Each token (µs)"], rows)


def run(folder, settings, names, pieces):
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / "settings.json").exists():
        path.write_text(json.dumps(settings))
    if json.loads(path.read_text()) != settings:
        raise SystemExit(f"{folder} has generations with other settings: {path.read_text()}")
    generate(folder, settings, names)
    if set(names) == set(SETS):
        files = {name: sorted(folder.glob(f"{name}-*.json")) for name in SETS}
        score({name: [r for path in files[name] for r in json.loads(path.read_text())] for name in SETS}, pieces)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="with fewer, it only generates")
    parser.add_argument("--time-only", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    for name, default in (("seed", 0), ("calibration", 320), ("clean", 100), ("max-tokens", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = vars(parser.parse_args())
    folder, names, time_only = (settings.pop(name) for name in ("folder", "sets", "time_only"))
    if settings["calibration"] < (needed := Calibrator(MAX_FALSE_ALARMS).num_needed) or settings["clean"] < 2:
        parser.error(f"it needs --calibration of at least {needed}, and --clean of at least 2")
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    pieces = token_bytes(tokenizer)
    if not time_only:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                run(folder or Path(scratch), settings, names, pieces)
            except TooLittleTraffic as error:
                raise SystemExit(str(error)) from None
    if set(names) == set(SETS):
        time_monitors(tokenizer, pieces)


if __name__ == "__main__":
    main()
