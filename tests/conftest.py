import os

from hypothesis import settings

# Test processes run side by side; with a thread per core each they would only slow each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
