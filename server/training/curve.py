"""The observer of a training: it measures the word error rate and the leakage as rounds go by."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic import BaseModel

from fedasr.errors import AuditError
from fedasr.progress import staged
from fedasr.results.rounds import RoundResult
from fedasr.results.scored import round_result
from fedasr.statistics.wer import WordErrors
from fedasr.training.global_model import GlobalModel
from server.audit.audit import answer_audit
from server.audit.preparation import Audit
from server.federation.inbox import Inbox
from server.federation.loop import Observer
from server.federation.runtime import Runtime


class Measured(BaseModel):
    rounds: list[RoundResult] = []
    first: WordErrors | None = None
    last: WordErrors | None = None
    failures: Counter[str] = Counter()
    """How many updates failed, by reason."""
    replies: int = 0


class Curve(Observer):
    """A curve observes a training, and measures its word error rate and leakage as it goes."""

    def __init__(
        self,
        is_due: Callable[[int], bool],
        word_errors: Callable[[GlobalModel], WordErrors],
        audits: Sequence[Audit],
        runtime: Runtime,
    ) -> None:
        self._is_due, self._word_errors = is_due, word_errors
        self._audits, self._runtime, self.measured = audits, runtime, Measured()

    @property
    def noted(self) -> str:
        return self.measured.model_dump_json()

    @noted.setter
    def noted(self, text: str) -> None:
        self.measured = Measured.model_validate_json(text)

    def starts(self, model: GlobalModel) -> None:
        self._measure(0, model)
        self.measured.first = self.measured.last

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        assert model
        self.measured.failures.update(inbox.failures.values())
        self.measured.replies += inbox.replies
        if not self.measured.replies:
            raise AuditError(
                f"Every client failed. The first: {next(iter(inbox.failures.values()))}."
            )
        if self._is_due(number):
            self._measure(number, model)

    def _measure(self, number: int, model: GlobalModel) -> None:
        """The audits' updates start from this W_g, and never enter the model."""
        progress = staged(self._runtime.progress, f"after round {number}")
        progress(0, 1, "decoding")
        self.measured.last, results = self._word_errors(model), []
        # These updates would never be asked for again, and would fill the disk.
        with self._runtime.store.scratch() as store:
            runtime = replace(self._runtime, store=store, progress=progress)
            for audit in self._audits:
                audit = replace(audit, start=model, stale_model=None)
                try:
                    results.append(answer_audit(audit, runtime, with_ceiling=False).result)
                except AuditError as error:
                    self.measured.failures[f"after round {number}, in an audit: {error}"] += 1
        self.measured.rounds.append(round_result(number, results, self.measured.last.rate))
