"""The real command, with faults that bytes at the end of an image set off.

WAIT holds the image up while the file $GATE exists, and FATAL kills the process. No file may grow
past $FILE_LIMIT bytes, which stands in for a full disk.
"""

import os
import resource
import signal
import time
from pathlib import Path

from laplace_serve.cli.main import main
from laplace_serve.models.preprocessing import Preprocessing

prepare = Preprocessing.prepare


def faulty_prepare(self, image, **options):
    if image.endswith(b"FATAL"):
        os.kill(os.getpid(), signal.SIGKILL)
    while image.endswith(b"WAIT") and Path(os.environ["GATE"]).exists():
        time.sleep(0.005)
    return prepare(self, image, **options)


if limit := os.environ.get("FILE_LIMIT"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
Preprocessing.prepare = faulty_prepare
main()
