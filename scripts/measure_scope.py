"""How many ordinary new cases fall outside the scope of a calibration, over random splits by patient.

python scripts/measure_scope.py TABLE

One image each of 300 patients sets the scope, and every image of the other patients is tested. The figures in
docs/results.md are for a sample of ChestX-ray14 and for HAM10000.
"""

import argparse

import numpy as np

from monai_conformal.calibration.scope import Scope, scope_columns
from monai_conformal.tables.table import read_table


def shares_outside(path, cases=300, splits=200):
    """Per split: one image each of `cases` patients sets the scope, and every image of the others is tried."""
    table, random = read_table(path), np.random.default_rng(0)
    columns = {name: np.array(table.column(name)) for name in scope_columns(dict.fromkeys(table.columns))}
    patients = np.unique(table.column("patient_id"), return_inverse=True)[1]
    for _ in range(splits):
        order = random.permutation(len(table))
        seen = random.choice(order[np.unique(patients[order], return_index=True)[1]], cases, replace=False)
        new = np.flatnonzero(~np.isin(patients, patients[seen]))
        scope = Scope.of({name: column[seen] for name, column in columns.items()}, cases)
        yield len(scope.outside({name: column[new] for name, column in columns.items()}, len(new))) / len(new)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", help="with patient_id, and age or the scope columns that infer writes")
    for path in parser.parse_args().tables:
        shares = list(shares_outside(path))
        print(f"{path}: {np.mean(shares):.3%} outside on average, and {max(shares):.3%} in the worst split")
