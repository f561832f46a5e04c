from monai_conformal.audit.api import evaluation_of
from monai_conformal.tables.table import read_table


def audited(path, *arguments, **more):
    """The metrics of an audit."""
    return evaluation_of(read_table(path), *arguments, **more).metrics
