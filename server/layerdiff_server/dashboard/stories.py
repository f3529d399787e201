"""Where a regression began among a project's runs, and whether a later commit fixed it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from layerdiff_core.models.api import Run
from layerdiff_core.models.verdict import PASSES
from layerdiff_server.store.comparisons.headline import Headline

_SERIAL = re.compile(r"[0-9a-f]{7,64}|[0-9]+$")  # a commit or a build number in a run's name


@dataclass(eq=False)
class Entry:
    run: Run
    headline: Headline
    commit: int  # the place of its commit. A run with no commit has a place of its own.
    series: str

    @property
    def is_good(self) -> bool:
        return not self.run.regresses and (self.run.is_baseline or self.run.verdict in PASSES)

    @property
    def faults(self) -> list[str]:
        return self.headline.findings or self.headline.failed_gates

    @property
    def branch(self) -> str:
        return self.run.git.branch if self.run.git else ""


@dataclass
class Story:
    """The latest regression of one series."""

    series: str
    first: Run  # the first run with the latest fault
    after: Run | None  # the last run before it that did not have that fault
    unjudged: list[Run]  # between those two, so the fault may have come with any of them
    finding: str | None
    gate: str | None  # the failed gate, where no module is at fault
    fixed_by: Run | None


def in_commit_order(runs: Sequence[Run], headlines: Mapping[str, Headline]) -> list[Entry]:
    """Oldest first. A commit whose age is not known counts from its first run."""
    commits: dict[str, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started_at):
        commits[run.git.commit if run.git else run.id].append(run)

    def known(own: list[Run], name: str) -> int | None:
        return next(filter(None, (getattr(run.git, name, None) for run in own)), None)

    def age(own: list[Run]) -> tuple[float, float]:
        depth, time = known(own, "depth") or 0, known(own, "time") or own[0].started_at.timestamp()
        return (depth, time) if by_depth else (time, depth)

    # Depth is right even where clocks were wrong, but shallow clones do not have it.
    by_depth = all(known(own, "depth") for own in commits.values())
    entries = [
        Entry(run, headline := headlines.get(run.id, Headline.read(None)), place, headline.series)
        for place, own in enumerate(sorted(commits.values(), key=age))
        for run in own
    ]
    _split_series(entries, lambda run: [_SERIAL.sub("", run.name).strip("-_./@# ")])
    _split_series(entries, lambda run: run.tags)
    return entries


def _split_series(entries: list[Entry], labels_of: Callable[[Run], Sequence[str]]) -> None:
    """Split a series by its runs' labels if, at several commits, its runs have different ones."""
    for series in _by_series(entries).values():
        uses = {(label, entry.commit) for entry in series for label in labels_of(entry.run)}
        commits = Counter(label for label, _ in uses)
        labels = {e: ", ".join(n for n in labels_of(e.run) if commits[n] > 1) for e in series}
        kinds = Counter(
            commit for commit, _ in {(e.commit, labels[e]) for e in series if labels[e]}
        )
        if sum(count > 1 for count in kinds.values()) > 1:
            for entry, label in labels.items():
                entry.series = ", ".join(filter(None, (entry.series, label)))


def _by_series(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.series].append(entry)
    return found


def stories(entries: Sequence[Entry]) -> list[Story]:
    """One for each series that has regressed. Those that are not fixed come first."""
    baseline = next((entry for entry in entries if entry.run.is_baseline), None)
    trunk = baseline.branch if baseline else ""
    found = []
    for series in _by_series(entries).values():
        # A run from before the baseline may only lack later changes. It counts once one has passed.
        start = min((e.commit for e in (*series, baseline) if e and e.is_good), default=0)
        series = [entry for entry in series if entry.commit >= start]
        bad = [entry for entry in series if entry.run.regresses]
        # A later branch must not hide that the baseline's own branch is still broken.
        lasts = [entry for entry in bad if entry.branch == trunk][-1:] + bad[-1:]
        if told := [_story(series, last, trunk) for last in lasts]:
            found.append(next((story for story in told if not story.fixed_by), told[-1]))
    return sorted(found, key=lambda story: story.fixed_by is not None)


def _story(series: list[Entry], last: Entry, trunk: str) -> Story:
    line = [e for e in series if not last.branch or e.branch in (last.branch, trunk, "")]
    before = [e for e in line[: line.index(last)] if e.run.regresses or e.is_good]
    first, faults = last, last.faults
    while before and before[-1].run.regresses:
        shared = [fault for fault in faults if fault in before[-1].faults]
        if faults and not shared:
            break
        first, faults = before.pop(), shared
    after = before[-1] if before else None
    between = line[line.index(after) + 1 : line.index(first)] if after else []
    fault = next(iter(faults), None)
    return Story(
        series=last.series,
        first=first.run,
        after=after.run if after else None,
        unjudged=[entry.run for entry in between],
        finding=fault if last.headline.findings else None,
        gate=None if last.headline.findings else fault,
        fixed_by=next((entry.run for entry in line if _fixes(entry, last)), None),
    )


def _fixes(entry: Entry, bad: Entry) -> bool:
    """Whether a later commit of the same branch passed, and was compared on as much."""
    if not entry.is_good or entry.commit <= bad.commit or bad.run.verdict != "regression":
        return False  # a pass against the baseline does not repeat a failed check or audit
    if entry.branch and bad.branch and entry.branch != bad.branch:
        return False
    if (entry.run.is_baseline or bad.run.git) and not (entry.run.git and bad.run.git):
        return False  # nothing shows that its code is the later one
    ours, theirs = entry.headline, bad.headline
    return entry.run.is_baseline or (
        ours.tokens >= theirs.tokens and ours.modules >= theirs.modules
    )
