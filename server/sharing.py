"""One training pass for audits that differ only in what is done to the finished update."""

from collections import defaultdict
from collections.abc import Sequence

from fedasr.training.task import Task
from server.collection import first_round
from server.jobs import Job
from server.local import LocalEngine
from server.preparation import Prepared
from server.status import Progress


def train_together(audits: Sequence[Prepared], progress: Progress) -> None:
    """Store their first rounds. A client that fails here is tried again, and reported, later."""
    groups = defaultdict(list)
    for prepared in audits:
        groups[prepared.config.model, prepared.defenses.on("audio", "model")].append(prepared)
    for group in groups.values():
        engine = LocalEngine(group[0].config)
        tasks: dict[str, Task] = {}
        for prepared in group:
            model, missing = first_round(prepared, engine.hardware())
            tasks |= missing
        if tasks:
            # A client keeps its last training, so those that share one go in a row.
            due = sorted(tasks.values(), key=lambda task: (task.training, task.id))
            engine.run(Job(model, due, group[0].arsenal.featurizers, progress))
