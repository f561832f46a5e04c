"""What a test needs from outside the project. It skips on a user's machine and fails in CI."""

import os
import shutil
from pathlib import Path

import pytest
import torch

SHARED = Path(__file__).resolve().parents[2] / "shared"

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    """The path of a system program.

    pynetdicom installs scripts with DCMTK's names, in this environment and in any other that is active. So folders with
    its `qrscp`, a name that DCMTK does not use, are left out.
    """
    folders = [folder for folder in [*os.get_exec_path(), "/usr/sbin"] if not shutil.which("qrscp", path=folder)]
    return shutil.which(name, path=os.pathsep.join(folders)) or missing(f"the program {name}")


def shared(path):
    """A file of the real data or its tools, which lie beside the checkout."""
    return SHARED / path if (SHARED / path).exists() else missing(f"the real data, ../shared/{path}")
