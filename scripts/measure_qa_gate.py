"""Gates one model's answers to the questions of EVOUNA (Wang et al., 2023), as Gui et al. gate TriviaQA's.

python scripts/measure_qa_gate.py CASES_CSV OUT_FOLDER

An answer is good if people judged it correct. Its score needs no reference: it is the share of its words that another
model's answer holds, averaged over the four others. The question's own words don't count, since long answers repeat
them. `--score` gives two plainer overlaps. This writes the draft table and the policy, and runs `gate evaluate`.

EVOUNA is under Apache-2.0, and its questions are from TriviaQA and Natural Questions. The drafts are the answers in
`answer_fid`. In each split, half of the questions calibrate, and the others are gated one at a time. Gui et al. instead
fit a predictor on ten samples of one model.

    target  FDR            power          answers released
    0.05    0.038 ± 0.002  0.41 ± 0.02    0.32
    0.1     0.097 ± 0.001  0.840 ± 0.003  0.69
    0.15    0.139 ± 0.002  0.911 ± 0.002  0.79

At 0.1, `--score all_words` gives an FDR of 0.088 and a power of 0.78, and `--score rouge` gives 0.102 and 0.75. The
Jaccard index did worse.
"""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from monai_conformal import Draft
from monai_conformal.cli import main
from monai_conformal.gate.drafts import write_drafts
from monai_conformal.gate.similarity import word_overlap, words

OTHERS = ("gpt35", "chatgpt", "gpt4", "newbing")


def shared_words(answer: str, other: str, question: str) -> float:
    own = set(words(answer)).difference(words(question))
    return len(own.intersection(words(other))) / max(len(own), 1)


SCORES = {
    "new_words": shared_words,
    "all_words": lambda answer, other, _: shared_words(answer, other, ""),
    "rouge": lambda answer, other, _: word_overlap(answer, other),
}


def read_answers(cases: Path, overlap: Callable[[str, str, str], float]) -> list[Draft]:
    with cases.open(encoding="utf-8", newline="") as file:
        return [
            Draft(
                row["id"],
                row["answer_fid"],
                score=fmean(overlap(row["answer_fid"], row[f"answer_{other}"], row["question"]) for other in OTHERS),
                aligned=bool(int(row["correct_fid"])),
                attributes={"source": row["source"]},
            )
            for row in csv.DictReader(file)
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--score", choices=SCORES, default="new_words")
    parser.add_argument("--confidence", default="on_average")
    parser.add_argument("--splits", default="200")
    arguments = parser.parse_args()
    table, policy, audit = (arguments.out / name for name in ("answers.csv", "gate.yaml", "audit"))
    arguments.out.mkdir(parents=True, exist_ok=True)
    write_drafts(table, read_answers(arguments.cases, SCORES[arguments.score]))
    policy.write_text(f"fdr: 0.1\nconfidence: {arguments.confidence}\nlabeler: none\n", encoding="utf-8")
    main(["gate", "evaluate", str(table), "--policy", str(policy), "--out", str(audit), "--splits", arguments.splits])
