"""Under torchrun every process runs the command, and only the first one prints and writes."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

_SECONDS_FOR_FIRST_TO_FAIL = 3


def is_first_process() -> bool:
    return not _is_one_of_several() or os.environ["RANK"] == "0"


def _is_one_of_several() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def among_processes() -> Iterator[None]:
    if not _is_one_of_several():
        yield
        return
    from uqconvert.distributed import joined

    with joined():
        if is_first_process():
            yield
            return
        try:
            with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
                yield
        except Exception:
            # If the first process has met the same fault, it reports it, and torchrun stops this one.
            time.sleep(_SECONDS_FOR_FIRST_TO_FAIL)
            raise
