"""A pytest plug-in that gives each check a time limit, and a row of a table as soon as it ends."""

import signal
import time
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import pytest

#: For a check with no `timeout` mark. It includes starting the ranks.
DEFAULT_SECONDS = 45
#: After so many checks in a row have run out of time on one setup, its others are not tried.
TIMEOUTS_IN_A_ROW = 2
_LONGEST_NOTE = 200


def _setup_of(item: pytest.Item) -> str:
    return item.name.partition("[")[2].removesuffix("]")


def _last_line(report: Any) -> str:
    """Of the error, since a rank's ends in its traceback."""
    if report.skipped:
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else str(report.longrepr)).strip().splitlines() or [""]
    return str(lines[-1] if "RankError" in lines[0] or crash is None else lines[0])


class Table:
    """`write` takes a line. Checks that are left at `deadline`, by `time.monotonic`, fail."""

    def __init__(self, write: Callable[[str], None], deadline: float) -> None:
        self.results: Counter[str] = Counter()
        self._write = write
        self._deadline = deadline
        self._timeouts: Counter[str] = Counter()
        self._timed_out = False
        self._reports: list[pytest.TestReport] = []
        self._figures: list[str] = []

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        parser.addoption("--device")

    def pytest_sessionstart(self) -> None:
        self._write("| Check | Setup | Result | Seconds | Note |")
        self._write("|---|---|---|---|---|")

    def _row(self, check: str, setup: str, result: str, seconds: float, note: str) -> None:
        self.results[result] += 1
        note = " ".join(note.replace("|", "\\|").split())[:_LONGEST_NOTE]
        self._write(f"| {check} | {setup} | {result} | {seconds:.1f} | {note} |")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._row(
                report.nodeid, "", "FAILED" if report.failed else "not run", 0, _last_line(report)
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._reports, self._timed_out = [], False
        outcome = yield
        signal.setitimer(signal.ITIMER_REAL, 0)
        setup = _setup_of(item)
        if any(each.when == "call" for each in self._reports) or self._timed_out:
            self._timeouts[setup] = self._timeouts[setup] + 1 if self._timed_out else 0

        properties = dict(item.user_properties)
        result, note = "passed", str(properties.get("note", ""))
        for report in self._reports:
            if not report.passed and result != "FAILED":
                result = "FAILED" if report.failed else "not run"
                note = f"{_last_line(report)} {note}"
        check = item.name.partition("[")[0].removeprefix("test_").replace("_", " ")
        self._row(check, setup, result, sum(each.duration for each in self._reports), note)
        if figures := properties.get("figures"):
            self._figures.append(f"\n## {check}, {setup}\n\n{figures}")
        return outcome

    # As a plug-in that is added late, this runs after pytest has skipped what is marked so, and
    # before it sets up the fixtures.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        mark = item.get_closest_marker("timeout")
        seconds = min(mark.args[0] if mark else DEFAULT_SECONDS, self._deadline - time.monotonic())
        if seconds <= 0:
            pytest.fail("not tried: the kit's time is up", pytrace=False)
        if _setup_of(item) and self._timeouts[_setup_of(item)] >= TIMEOUTS_IN_A_ROW:
            pytest.fail("not tried: checks on this setup keep hanging", pytrace=False)

        def expire(*_: object) -> NoReturn:
            self._timed_out = True
            pytest.fail(f"no end after {seconds:.0f} s")

        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_sessionfinish(self) -> None:
        for figures in self._figures:
            self._write(figures)
