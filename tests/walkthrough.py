"""Runs docs/walkthrough.md. `python tests/walkthrough.py` rewrites its output and, with chromium, its picture."""

import difflib
import io
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

from uqconvert.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/walkthrough.md"
# A command, and the lines of its output that the page shows.
STEP = re.compile(r"```sh\n(uqconvert .*)\n```\n(?:\n```text\n([^`]*)```\n)?")


def wording(line):
    return " ".join(re.findall("[a-zA-Z]+|--+", line))


def refreshed(step):
    """The step with each shown line replaced by the nearest one that the command prints."""
    with redirect_stdout(io.StringIO()) as out, suppress(SystemExit):
        main(shlex.split(step[1])[1:])
    if step[2] is None:
        return step[0]
    printed = {wording(line): line.rstrip() for line in reversed(out.getvalue().splitlines())}
    nearest = (difflib.get_close_matches(wording(line), printed, 1, 0)[0] for line in step[2].splitlines())
    lines = [printed[each] for each in nearest]
    return step[0].replace(step[2], "\n".join(lines) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        subprocess.run([sys.executable, ROOT / "examples/digits.py"], check=True)
        PAGE.write_text(STEP.sub(refreshed, PAGE.read_text()))
        browser = ["chromium", "--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]
        picture = [
            "--hide-scrollbars",
            "--window-size=1100,1135",
            f"--screenshot={ROOT}/docs/images/report.png",
        ]
        subprocess.run([*browser, *picture, Path("report.html").resolve().as_uri()], check=True)
