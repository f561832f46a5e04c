import os
import sys

import pytest
from hypothesis import settings

# Test processes run side by side; with a thread per core each they would only slow each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests compare logits to the last digit, and must leave the user's cache of graphs alone.
os.environ.setdefault("MONAI_CONFORMAL_RUNTIME", "torch")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def own_imports(monkeypatch):
    """MONAI's workflow leaves a bundle on the path, and its `scripts` imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "scripts"}
    yield
    sys.modules.pop("scripts", None)
    sys.modules.update(ours)


@pytest.fixture(autouse=True, scope="module")
def no_bundle_stays_on_the_path(tmp_path_factory):
    """MONAI's workflow leaves its bundle there, whose `scripts` would hide ours from the next file's processes."""
    yield
    temporary = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(temporary)]
