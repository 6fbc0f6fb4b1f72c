"""The observer of a training: it measures the word error rate and the leakage as rounds go by."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from fedasr.errors import AuditError
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import staged
from fedasr.results.findings import RoundResult, round_result
from fedasr.statistics.wer import WordErrors
from fedasr.training.global_model import GlobalModel
from server.audit.audit import answer_audit
from server.audit.preparation import Audit
from server.federation.inbox import Inbox
from server.federation.loop import Noting
from server.federation.runtime import Runtime
from server.training.federated import Scorer


class Points(BaseModel):
    rounds: list[RoundResult] = []
    first: WordErrors | None = None
    last: WordErrors | None = None


@dataclass
class Curve(Noting[Points]):
    """A curve measures the first W_g, and then W_g after each round that is `due`."""

    due: Collection[int]
    scorer: Scorer
    test: Sequence[CheckedUtterance]
    audits: Sequence[Audit]
    runtime: Runtime
    notes: Points = field(default_factory=Points)

    def starts(self, model: GlobalModel) -> None:
        self._measure(0, model)
        self.notes.first = self.notes.last

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        assert model
        if number == 1 and not inbox.replies:
            first = next(iter(inbox.failed.values()))
            raise AuditError(f"Every client failed. The first: {first}.")
        if number in self.due:
            self._measure(number, model)

    def _measure(self, number: int, model: GlobalModel) -> None:
        """The audits' updates start from this W_g, and never enter the model."""
        progress = staged(self.runtime.progress, f"after round {number}")
        progress(0, 1, "decoding")
        self.notes.last = self.scorer.word_errors(model, self.test)
        results, failures = [], {}
        # These updates would never be asked for again, and would fill the disk.
        with self.runtime.store.scratch() as store:
            runtime = replace(self.runtime, store=store, progress=progress)
            for audit in self.audits:
                audit = replace(audit, start=model, stale_model=None)
                try:
                    results.append(answer_audit(audit, runtime, with_ceiling=False).result)
                except AuditError as error:
                    failures[audit.config.attribute] = str(error)
        self.notes.rounds.append(round_result(number, results, self.notes.last.rate, failures))
