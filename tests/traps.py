"""An inferer that harms its own process."""

import os
import signal
import threading
import time
from pathlib import Path

from monai.inferers import SimpleInferer


class Trap(SimpleInferer):
    """Each call takes the first word from `file`: `hang`, or a signal to send to itself."""

    def __init__(self, file):
        super().__init__()
        self._file = Path(file)

    def __call__(self, *arguments, **options):
        if words := self._file.exists() and self._file.read_text().split():
            self._file.write_text(" ".join(words[1:]))
            if words[0] == "hang":
                threading.Event().wait()
            os.kill(os.getpid(), signal.Signals[words[0]])
            time.sleep(1.5)  # still at work when the signal is noticed
        return super().__call__(*arguments, **options)
