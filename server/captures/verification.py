"""Whether a capture shows the protection that a spec states."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2, ncx2, norm

from attacks.live.folder import CaptureFolder, Size
from fedasr.capture import Entry
from fedasr.defenses.after_training import LocalDp
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import InputError, counted, listing
from fedasr.report.output import write_report
from fedasr.results.defenses import Check, Verification
from fedasr.storage.files import occupied

_FIRST_VERSION = 4
"""Older captures kept no sizes, nodes or names of metrics."""
_FALSE_ALARM = 1e-6
"""How often each test of the noise may fail a sound run."""
_TOLERANCE, _FALSE_PASS = 0.1, 1e-3
"""Noise that is short by this share passes at most so often."""
_ROUNDING = 0.01
"""The share of the noise that rounding may take away."""


class _Energy(NamedTuple):
    """This sums some values of updates, in units of the deviation that their noise should have."""

    values: float
    magnitudes: float
    squares: float
    signal: float
    """The most that the clipped updates can add to the squares, on average."""


def verify_capture(capture: Path, spec: str, out: Path) -> Verification:
    defenses, privacy = _terms(spec)
    cohort = defenses.smallest_sum
    run = CaptureFolder.latest(capture)
    record, entries = run.record, run.entries()
    updates = {entry.key: entry for entry in entries if entry.nodes}
    sizes = {key: found for key in updates if (found := run.sizes(key))}
    members = [len(entry.nodes) for entry in updates.values()]
    # A mean of n updates has 1 / sqrt(n) of the noise of one.
    deviations = {key: privacy.deviation / math.sqrt(len(updates[key].nodes)) for key in sizes}
    sizes = _drawn(sizes)
    values = {key: sum(size.values for size in sizes[key].values()) for key in sizes}
    squares = sum(size.squares for arrays in sizes.values() for size in arrays.values())
    expected = sum(values[key] * deviations[key] ** 2 for key in sizes)
    count, gaps = sum(values.values()), list(_gaps(run, entries, sizes))

    checks = [
        Check.of("The whole run was recorded", gaps, f"It has {counted(len(sizes), 'update')}.")
    ]
    if updates:
        checks.append(_specs(list(updates.values()), defenses.privacy_spec))
        checks += [_sums(members, cohort)] if cohort > 1 else []
        checks += [_noise(sizes, deviations, privacy.norm)] if sizes else []
        checks += [_extras(record.extras), _budget(list(updates.values()), privacy.updates)]
    result = Verification(
        capture=str(run.path),
        defense=spec,
        passed=all(check.passed for check in checks),
        summed=min(members, default=0) >= max(cohort, 2),
        noise_expected=math.sqrt(expected / count) if count else None,
        noise_measured=math.sqrt(squares / count) if count else None,
        values=count,
        without_update=len(entries) - len(updates) if updates else 0,
        checks=checks,
        app=record.app,
        recorded=record.started,
        guarantee=defenses.guarantee,
    )
    with occupied(out):
        return write_report(out, result)


def _terms(spec: str) -> tuple[Defenses, LocalDp]:
    defenses = parse_defenses(spec)
    if not (defenses.guarantee and (privacy := defenses.privacy)):
        none = f"{spec!r} states no guarantee to verify. It needs local-dp or distributed-dp."
        raise InputError(*defenses.proof().void or [none])
    if (last := defenses.on("update").stages[-1]).defense is not privacy:
        raise InputError(f"The noise cannot be measured after {last.spec} has altered it.")
    return defenses, privacy


def _gaps(
    run: CaptureFolder, entries: Sequence[Entry], sizes: Mapping[str, object]
) -> Iterator[str]:
    record, due = run.record, run.count()
    if record.schema_version < _FIRST_VERSION:
        yield "An older fedasr made this capture, and measured no noise. Capture again."
        return
    if record.unheard:
        yield f"These rounds were not recorded: {listing(record.unheard)}. Leave rounds= out."
    if due is None:
        yield "Its count of the replies is missing, so some may be lost."
    elif lost := due - sum(len(entry.senders) for entry in entries):
        yield f"The capture is off by {abs(lost)} from the {due} replies that were due."
    if unread := [entry for entry in entries if entry.nodes and entry.key not in sizes]:
        cause = unread[0].failure or "its sizes are missing"
        yield f"{counted(len(unread), 'update')} could not be measured. The first: {cause}."
    elif not sizes:
        causes = (f" The first reply: {entry.failure}." for entry in entries)
        yield "No update arrived." + next(causes, "")


def _specs(updates: Sequence[Entry], spec: str) -> Check:
    """The noise alone cannot show this: a larger clipping norm may come with the same noise."""
    claim, named = "The devices run this spec", {each for entry in updates for each in entry.specs}
    if others := sorted(named - {spec, ""}):
        return Check.of(claim, [f"Replies name {others[0]}, and not {spec}."], "")
    if "" in named or not all(entry.specs for entry in updates):
        advice = "Capture again, with the mods and the adversary of this release."
        return Check.unknown(claim, f"Not every reply names its spec. {advice}")
    return Check.of(claim, [], "Every reply names it.")


def _sums(members: Sequence[int], cohort: int) -> Check:
    small = sum(count < cohort for count in members)
    smallest = f"The smallest has {counted(min(members), 'device')}."
    fault = f"{small} of {counted(len(members), 'update')} had fewer. {smallest}"
    claim = f"The server saw only aggregates of {cohort} or more devices"
    return Check.of(claim, [fault] if small else [], smallest)


def _extras(names: Sequence[str]) -> Check:
    faults = [f"Replies also held: {listing(names)}."] if names else []
    return Check.of("Devices sent nothing but updates", faults, "No reply held other records.")


def _budget(updates: Sequence[Entry], allowed: int) -> Check:
    """One person may have several nodes, so the ids from `identify=` are counted too."""
    by_node = Counter(node for entry in updates for node in entry.nodes)
    by_id = Counter(id_ for entry in updates if not entry.failure for id_ in entry.senders)
    name, most = (by_node | by_id).most_common(1)[0]
    faults = [f"{name} sent {most}."] if most > allowed else []
    claim = f"No device sent more than {counted(allowed, 'update')}"
    return Check.of(claim, faults, f"The most was {most}.")


def _drawn(sizes: Mapping[str, Mapping[str, Size]]) -> dict[str, dict[str, Size]]:
    """Leaves out arrays that no device ever changed, and the second copy of a tied one."""
    changed = {name for arrays in sizes.values() for name in arrays if arrays[name].squares}
    drawn = {}
    for key, arrays in sizes.items():
        names = {size if size.squares else name: name for name, size in arrays.items()}
        drawn[key] = {n: arrays[n] for n in names.values() if n in changed and arrays[n].values}
    return drawn


def _noise(
    sizes: Mapping[str, Mapping[str, Size]], deviations: Mapping[str, float], clip: float
) -> Check:
    """Over its variance, a clipped update plus Gaussian noise has chi-squared squares.

    The update can only raise them, and by no more than its norm allows. So each array of each
    reply is tested against too little noise, and so are their totals by array and by reply.
    """
    parts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(_Energy._fields)))
    for key, arrays in sizes.items():
        unit = deviations[key]
        for position, (name, size) in enumerate(arrays.items()):
            energy = np.array([size.values, size.magnitudes / unit, size.squares / unit**2, 0])
            signal = np.array([0, 0, 0, (clip / unit) ** 2])
            for part in ("the whole run", key):
                parts[part] += energy + signal * (position == 0)
            for part in (f"the array {name}", f"the array {name} in {key}"):
                parts[part] += energy + signal
    claim = "The noise has the stated size"
    if faults := list(_noise_faults(parts)) if parts else ["No device changed any value."]:
        return Check.of(claim, faults[:1], "")
    whole, weaker = _Energy(*parts["the whole run"]), (1 - _TOLERANCE) ** 2
    if ncx2.sf(whole.squares / weaker, whole.values, whole.signal / weaker) < _FALSE_PASS:
        return Check.of(
            claim, [], f"It is at least {1 - _TOLERANCE:.0%} of what the spec requires."
        )
    # More rounds raise the values and the updates' share of them alike.
    if whole.signal > (1 - weaker) / 2 * whole.values:
        cause = "The updates could make up for missing noise, as they are large beside it."
        advice = "Capture a trial whose spec has a smaller cohort or epsilon, or send more weights."
        return Check.unknown(claim, f"{cause} {advice}")
    advice = f"{whole.values:,.0f} values are too few to measure it to within {_TOLERANCE:.0%}."
    return Check.unknown(claim, f"{advice} Capture more rounds.")


def _noise_faults(parts: Mapping[str, np.ndarray]) -> Iterator[str]:
    names, level = np.array(list(parts)), _FALSE_ALARM / len(parts)
    values, _, squares, signal = np.array(list(parts.values())).T
    shares, whole = np.sqrt(squares / values), _Energy(*parts["the whole run"])
    too_little = chi2.cdf(squares / (1 - _ROUNDING) ** 2, values) < level
    for name, share in zip(names[too_little], shares[too_little], strict=True):
        yield f"In {name}, the values spread only {share:.0%} as far as the noise should."
    too_much = ncx2.sf(squares / (1 + _TOLERANCE) ** 2, values, signal) < level
    for name, share in zip(names[too_much], shares[too_much], strict=True):
        yield (
            f"In {name}, the values spread {share:.3g} times as far as the noise should. The "
            "devices have another spec, or do not clip."
        )
    # A Gaussian's mean magnitude is sqrt(2 / pi). Adam's steps have more, and sparse values less.
    surplus = whole.magnitudes - math.sqrt(2 / math.pi * whole.values * whole.squares)
    chance = norm.isf(_FALSE_ALARM) * math.sqrt(whole.values)
    if abs(surplus) > chance + _TOLERANCE / 2 * whole.values + whole.signal:
        yield "The values have the size of the noise, but are not Gaussian."
