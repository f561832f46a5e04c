"""Score tables from file to file, and as DataFrames: us against pandas. Processor time, without the imports."""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import pandas as pd

import monai_conformal as mc
from monai_conformal.cli import tables as commands
from monai_conformal.tables.table import read_table, write_table
from scripts.bench.harness import Row, duration, interleaved, speedup
from tests.scores import save_rows, score_rows

ROWS, SHEET_ROWS = 10**6, 50_000
# Row by row, `calibrate` took 1.86 times as long as pandas, on 200,000 rows. The target is a third of that.
CALIBRATE_TARGET = round(3 / 1.86, 1)


def on_the_processor(work):
    def contender():
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            answer = work()
        return time.process_time() - start, answer

    return contender


def compared(rounds, **works):
    return interleaved({name: on_the_processor(work) for name, work in works.items()}, rounds)


def text_rows(folder):
    table, policy, calibration, out = (folder / name for name in ("t.csv", "p.yaml", "c.json", "out"))
    frame = pd.read_csv(save_rows(score_rows(ROWS), table), dtype={"id": str})
    policy.write_text("alpha: 0.1\ngroups: [sex]")
    seconds, answers = compared(
        2,
        pandas=lambda: pd.read_csv(table).to_json(folder / "theirs", orient="records", lines=True),
        calibrate=lambda: commands.calibrate(table, policy, calibration),
        predict=lambda: commands.predict(table, calibration, out),
        frames=lambda: mc.predict(calibration, frame).to_frame(),
    )
    with out.open() as lines:
        assert [tuple(json.loads(line)["set"]) for line in lines] == answers["frames"]["set"].tolist()
    peer = "pandas, from CSV to JSON lines"
    yield speedup(f"`predict`, {ROWS:,} rows", seconds["predict"], peer, seconds["pandas"], 1)
    yield speedup(f"`calibrate`, {ROWS:,} rows", seconds["calibrate"], peer, seconds["pandas"], CALIBRATE_TARGET)
    yield Row(f"`predict(...).to_frame()`, a DataFrame of {ROWS:,} rows", duration(seconds["frames"]), "", "")


def sheet_row(path):
    header, *rows = score_rows(SHEET_ROWS)
    write_table(path, header, ([*row[:4], int(row[4]), row[5], *map(float, row[6:])] for row in rows))
    seconds, answers = compared(2, ours=lambda: read_table(path), pandas=lambda: pd.read_excel(path, engine="openpyxl"))
    assert answers["ours"].numbers("logit_nv").tolist() == answers["pandas"]["logit_nv"].tolist()
    return speedup(f"reading xlsx, {SHEET_ROWS:,} rows", seconds["ours"], "pandas with openpyxl", seconds["pandas"], 5)


def run():
    with tempfile.TemporaryDirectory() as folder:
        yield from text_rows(Path(folder))
        yield sheet_row(Path(folder, "t.xlsx"))
