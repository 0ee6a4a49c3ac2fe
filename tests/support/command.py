import subprocess
import sys
from pathlib import Path

COMMAND = Path(sys.executable).with_name("laplace-serve")


def run(*arguments, succeeds=True, command=COMMAND, **options):
    """Run the installed command as a user would. No run may end in a traceback."""
    words = [str(word) for word in (command, *arguments)]
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=400, check=False, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == succeeds, done.stderr
    return done


def flags(options):
    return [
        word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)
    ]
