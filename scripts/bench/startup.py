"""How long a command takes to start, against importing torch."""

import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from scripts.bench.harness import Row, duration, interleaved, timed
from tests.scores import save_rows, score_rows

COMMAND = [sys.executable, "-m", "monai_conformal"]


def run():
    with tempfile.TemporaryDirectory() as folder:

        def started(*words):
            return timed(lambda: subprocess.run(words, cwd=folder, check=True, capture_output=True).stdout)

        save_rows(score_rows(), Path(folder, "scores.csv"))
        Path(folder, "policy.yaml").write_text("alpha: 0.1\ngroups: [sex]")
        started(*COMMAND, "calibrate", "scores.csv", "--policy", "policy.yaml", "--out", "c.json")()
        outs = (f"start-{number}" for number in count())
        contenders = {
            "`init`": lambda: started(*COMMAND, "init", "chest_xray", "--out", next(outs))(),
            "torch": started(sys.executable, "-c", "import torch"),
            "`--help`": started(*COMMAND, "--help"),
            "`predict` on 120 rows": started(*COMMAND, "predict", "scores.csv", "--calibration", "c.json"),
        }
        seconds, answers = interleaved(contenders)
    assert len(answers["`predict` on 120 rows"].splitlines()) == 120
    for work, most in (("`--help`", 0.2), ("`predict` on 120 rows", 1.5)):
        ratio, torch = seconds[work] / seconds["torch"], f"`import torch`: {duration(seconds['torch'])}"
        yield Row(work, duration(seconds[work]), torch, f"{ratio:.2f}× the time", f"{most}× at most", ratio <= most)
    init = seconds["`init`"]
    yield Row("`init`", duration(init), torch, f"{init / seconds['torch']:.2f}× the time", "under 1 s", init < 1)
