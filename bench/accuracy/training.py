"""Time to accuracy: the whole training command, and the gap that it reaches."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.harness import report
from bench.harness.commands import sddenet

METHOD = (
    "Seconds is the wall time of the whole `sddenet train` command, its final test included, with a warm cache. "
    "Gap is how much worse the policy is than the problem's reference, both on that test's fresh paths."
)


def run(problems: Sequence[str], seeds: int, preset: str | None, device: str, out: Path) -> None:
    title, rows = f"Time to accuracy on {device}, {preset or 'default'} recipe", []
    with tempfile.TemporaryDirectory() as folder:
        for name in problems:
            train = ["train", f"--problem={name}", f"--device={device}", f"--out={folder}/run.h5", "--force", "--json"]
            train += [f"--preset={preset}"] if preset else []
            sddenet(*train, "--iterations=1")  # fills the cache
            for seed in range(seeds):
                finished = sddenet(*train, f"--seed={seed}")
                summary = json.loads(finished.output)
                gap = {"gap_percent": 100 * summary["gap"], "stderr_percent": 100 * summary["gap_stderr"]}
                sizes = {key: summary[key] for key in ("iterations", "paths")}
                timing = {"seconds": finished.seconds, "compiled": finished.compiled}
                rows.append({"problem": name, "seed": seed, **timing, **gap, **sizes})
                report.progress(f"{name}, seed {seed}: {finished.seconds:.1f} s, gap {gap['gap_percent']:.4f}%")
                report.save(out, {"accuracy": rows}, title=title, method=METHOD)
    report.show(title, rows, method=METHOD)
