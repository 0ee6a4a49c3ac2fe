"""The real command, with faults that bytes at the end of an image set off.

WAIT holds the image up while the file $GATE exists, and FATAL kills the process. No file may grow
past $FILE_LIMIT bytes, which stands in for a full disk.
"""

import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

from laplace_serve.cli.main import main
from laplace_serve.models.preprocessing import Preprocessing

decode = Preprocessing.decode


def faulty_decode(self, image, **options):
    if image.endswith(b"FATAL"):
        os.kill(os.getpid(), signal.SIGKILL)
    if image.endswith(b"WAIT"):
        # By this very file, since the next test may make a new one before the next look.
        with suppress(FileNotFoundError), Path(os.environ["GATE"]).open() as gate:
            while os.fstat(gate.fileno()).st_nlink:
                time.sleep(0.005)
    return decode(self, image, **options)


if limit := os.environ.get("FILE_LIMIT"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
Preprocessing.decode = faulty_decode
main()
