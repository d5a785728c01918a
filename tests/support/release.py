"""The source of the first release, unpacked from git history, so that tests can run it as a separate program."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

RELEASE_COMMIT = "f9a9a6d"
_REPOSITORY = Path(__file__).parents[2]
_SOURCE_DIRECTORIES = ("schemas", "models", "workers")


def unpack_release(output_directory):
    """Unpack the release into `output_directory`, and return the PYTHONPATH under which `pathrank` is that release."""
    command = ["git", "-C", str(_REPOSITORY), "archive", RELEASE_COMMIT, *_SOURCE_DIRECTORIES]
    archived = subprocess.run(command, capture_output=True)
    assert archived.returncode == 0, f"the upgrade tests need a clone with full history: {archived.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(output_directory, filter="data")
    return os.pathsep.join(str(output_directory / name) for name in _SOURCE_DIRECTORIES)
