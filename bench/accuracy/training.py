"""Time to accuracy: the whole training command and the gap that it reaches, beside another release's if asked."""

from __future__ import annotations

import json
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import sddenet as sd
from bench.harness import report
from bench.harness.commands import sddenet

HERE = Path(__file__).parent
JOBS = {
    "portfolio": "portfolio",
    "consumption": "consumption",
    "lq": "lq",
    "portfolio-other": "portfolio --set=sigma=0.3 --set=lam=0.5 --set=beta=0.1",
    "consumption-other": "consumption --set=gamma=0.5 --set=sigma=0.3 --set=delay=0.5",
    "lq-other": "lq --set=matrix_seed=7 --set=dim=12 --set=lam=0.3",
    "wide": "portfolio --hidden=60 --iterations=20",
    "advertising": "{examples}/advertising.py:Advertising",
    "delayed-lq": "{examples}/delayed_lq.py:DelayedLQ",
    "hedging": "{examples}/hedging.py:Hedging --risk=entropic:10",
    "hedging-cvar": "{examples}/hedging.py:Hedging --risk=cvar:0.95",
    "heston-cvar": "{here}/heston.py:Heston --risk=cvar:0.95",
    "inventory": "{examples}/inventory.py:Inventory",
    "log-cost": "{examples}/local_control.py:LogCost",
    "noisy-control": "{examples}/local_control.py:NoisyControl",
    "markowitz": "{examples}/markowitz.py:Markowitz",
}
METHOD = (
    "Seconds is the wall time of the whole `sddenet train` command, its final test included, with a warm cache. "
    "Gap is how much worse the policy is than the problem's reference on that test's paths, and share is that over "
    "the reference's gain on the best constant. Behind is how much worse it is than the other release's policy, on "
    "the same paths. Figures are means over the seeds, and times are medians."
)


def _train(name: str, options: Sequence[str], examples: Path, checkout: Path | None) -> report.Row:
    problem, *own = (word.format(examples=examples, here=HERE) for word in JOBS[name].split())
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["train", f"--problem={problem}", *own, *options, f"--out={folder}/run.h5", "--json"]
        while (finished := sddenet(*arguments, checkout=checkout)).compiled:
            arguments.append("--force")
        sign = -1 if sd.load(f"{folder}/run.h5").problem["maximize"] else 1
    summary = {key: math.nan if value is None else value for key, value in json.loads(finished.output).items()}
    behind = summary["gap"] * abs(summary["reference"])
    return {
        "seconds": finished.seconds, "iterations": summary["iterations"],
        "loss": sign * summary["objective"] + summary["penalty"],
        "stderr": summary["stderr"], "gap_percent": 100 * summary["gap"], "gap_error": 100 * summary["gap_stderr"],
        "share_percent": 100 * behind / (behind + summary["gain_over_constant"] or math.nan),
    }  # fmt: skip


def _overall(runs: Sequence[report.Row]) -> report.Row:
    names = [name for name in runs[0] if name not in ("problem", "seed")]
    row = {
        name: (statistics.median if "seconds" in name else statistics.fmean)([r[name] for r in runs]) for name in names
    }
    sooner = {"sooner": row["other_seconds"] / row["seconds"]} if "other_seconds" in row else {}
    return {"problem": runs[0]["problem"], **sooner, **row}


def run(problems: Sequence[str], seeds: int, preset: str | None, against: Path | None, device: str, out: Path) -> None:
    """Both releases train on the examples of the one that is compared `against`."""
    title, runs, rows = f"Time to accuracy on {device}, {preset or 'default'} recipe", [], []
    examples = (against or HERE.parents[1]) / "examples"
    for name in problems:
        for seed in range(seeds):
            options = [f"--device={device}", f"--seed={seed}", *([f"--preset={preset}"] if preset else [])]
            own = {"problem": name, "seed": seed} | _train(name, options, examples, None)
            if against:
                other = _train(name, options, examples, against)
                own["behind_percent"] = 100 * (own["loss"] - other["loss"]) / abs(other["loss"])
                own |= {f"other_{key}": other[key] for key in ("seconds", "gap_percent", "stderr", "gap_error")}
            runs.append(own)
            report.progress(f"{name}, seed {seed}: {own['seconds']:.2f} s")
        rows.append(_overall(runs[-seeds:]))
        report.save(out, {"accuracy": runs, "problems": rows}, title=title, method=METHOD)
    report.show(title, rows, [name for name in rows[0] if name != "loss"], METHOD)
