"""The word error rate and the leakage of a model, measured while it trains."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from fedasr.errors import AuditError
from fedasr.planning.plan import CheckedUtterance
from fedasr.progress import staged
from fedasr.reasons import Reason
from fedasr.report.wording import proviso_of, with_proviso
from fedasr.results.findings import RoundResult, round_result
from fedasr.statistics.wer import WordErrors
from fedasr.training.global_model import GlobalModel
from server.audit.audit import answer_audit
from server.audit.preparation import Audit
from server.federation.loop import Observer
from server.federation.runtime import Runtime
from server.federation.uploads import Inbox
from server.training.federated import Scorer


class Points(BaseModel):
    rounds: list[RoundResult] = []
    first: WordErrors | None = None
    last: WordErrors | None = None


@dataclass
class Curve(Observer[Points]):
    """A curve measures the first W_g, and then W_g after each round that is `due`."""

    due: Collection[int]
    scorer: Scorer
    test: Sequence[CheckedUtterance]
    audits: Sequence[Audit]
    runtime: Runtime
    doubts: Callable[[], Sequence[Reason]]
    notes: Points = field(default_factory=Points)
    measured: GlobalModel | None = None

    def starts(self, model: GlobalModel) -> None:
        self._measure(0, model)
        self.notes.first = self.notes.last

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        assert model
        if number == 1 and len(inbox.failed) == len(inbox.averaged):
            first = next(iter(inbox.failed.values()))
            raise AuditError(f"Every client failed. The first: {first}.")
        if number in self.due:
            self._measure(number, model)

    def ends(self, number: int, model: GlobalModel) -> None:
        """A Flower strategy may stop early, or train in other rounds than it was asked to."""
        if model is not self.measured or self.notes.rounds[-1].round != number:
            self.notes.rounds = [each for each in self.notes.rounds if each.round < number]
            self._measure(number, model)

    def leaks_so_far(self) -> Iterator[str]:
        """A training that diverged has no result, so its error keeps what the audits found."""
        for each in self.notes.rounds:
            for name, verdict in each.verdicts.items():
                if verdict == "leaks":
                    leak = with_proviso(name, proviso_of(each.confounders.get(name, [])))
                    yield f"The updates of round {each.round} gave away {leak}."

    def _measure(self, number: int, model: GlobalModel) -> None:
        """The audits' updates start from this W_g, and never enter the model."""
        progress = staged(self.runtime.progress, f"after round {number}")
        progress(0, 1, "decoding")
        self.notes.last, self.measured = self.scorer.word_errors(model, self.test), model
        results, failures = [], {}
        # These updates would never be asked for again, and would fill the disk.
        with self.runtime.store.scratch() as store:
            runtime = replace(self.runtime, store=store, progress=progress)
            for audit in self.audits:
                audit = replace(audit, start=model, stale_model=None, doubts=self.doubts())
                try:
                    results.append(answer_audit(audit, runtime, with_ceiling=False).result)
                except AuditError as error:
                    failures[audit.config.attribute] = str(error)
        self.notes.rounds.append(round_result(number, results, self.notes.last.rate, failures))
