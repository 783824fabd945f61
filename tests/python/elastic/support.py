"""Drives elastic jobs from outside, as a user and their bad luck would."""

import contextlib
import json
import os
import random
import re
import signal
from pathlib import Path

import numpy as np

from harness import python_with
from launching import LoggedLaunch

SCRIPTS = Path(__file__).parent / "scripts"
FIXTURES = Path(__file__).parent / "fixtures"


def script(name, *arguments):
    framework = {"numpy": None, "kills": None, "late_variables": "tensorflow"}.get(name, name)
    return [python_with(framework), SCRIPTS / f"with_{name}.py", *arguments]


COUNTING = script("numpy")


def replay(sizes):
    """What with_numpy.py computes, if its steps have had these numbers of ranks."""
    total = np.zeros(4, np.int64)
    generators = []
    for size in sizes:
        added = range(len(generators), size)
        generators = generators[:size] + [
            (random.Random(r), np.random.RandomState(r)) for r in added
        ]
        draws = [
            second.randint(1000, size=4) + first.randrange(1000) for first, second in generators
        ]
        total = (31 * total + sum(draws)) % 1_000_003
    return total.tolist()


def kill(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Launch(LoggedLaunch):
    """Has `temporary` for its TMPDIR."""

    timeout = 180

    def __init__(self, command, folder, temporary, env, log):
        self.temporary = temporary
        super().__init__(
            command, folder, {"TMPDIR": str(temporary), "OMP_NUM_THREADS": "1", **env}, log
        )

    def events(self, kind, restart=None):
        """What the ranks have passed to `tell`, by restart and rank."""
        told = [json.loads(each) for each in re.findall(r"event (\{.*\})\n", self.output)]
        chosen = [e for e in told if e["kind"] == kind and restart in (None, e["restart"])]
        return sorted(chosen, key=lambda event: (event["restart"], event["rank"]))

    def says(self, text):
        self.until(lambda: text in self.output)

    def commits(self):
        """The newest commit's number in each folder."""
        newest = {}
        for pattern in (self.temporary / "roundel-state-*", self.folder / "state"):
            for folder in pattern.parent.glob(pattern.name):
                with contextlib.suppress(FileNotFoundError):
                    for file in folder.iterdir():
                        if match := re.fullmatch(r"state0\.run\d+\.commit(\d+)", file.name):
                            newest[folder] = max(newest.get(folder, 0), int(match[1]))
        return newest

    def training(self, restart, copies=1):
        """Waits until that run has stored a commit of its own. Returns its ranks' start events."""

        def all_started():
            ranks = self.events("start", restart)
            return ranks if ranks and len(ranks) == ranks[0]["size"] else None

        ranks = self.until(all_started)
        self.until(lambda: sum(n > ranks[0]["step"] for n in self.commits().values()) >= copies)
        return ranks

    def end(self, status=0):
        """Waits for the end, after which no folder of the job's may remain. Returns the output."""
        assert self.launcher.wait(self.timeout) == status
        assert not list(self.temporary.glob("roundel-state-*"))
        return self.output

    def finish(self):
        """Has with_numpy.py end, checks its result, and returns the number of ranks by step."""
        (self.folder / "finish").touch()
        self.end()
        (self.folder / "finish").unlink()
        results = self.events("result")
        sizes = results[0]["sizes"]
        assert [each["total"] for each in results] == [replay(sizes)] * sizes[-1]
        return sizes


class Discovery:
    """A discovery script, whose name a shell would take apart."""

    def __init__(self, folder):
        self._folder = folder
        script = folder / "find $(hosts); now"
        script.write_text("cat listed\n")
        script.chmod(0o755)
        self.flags = ["--host-discovery-script", script.name]

    def lists(self, *hosts):
        draft = self._folder / "draft"
        draft.write_text("".join(f"{host}\n" for host in hosts))
        draft.replace(self._folder / "listed")


def hosts_of(ranks):
    return "".join(each["host"] for each in ranks)


def pids_of(ranks):
    return [each["pid"] for each in ranks]


def last_line(output):
    return output.splitlines()[-1]
