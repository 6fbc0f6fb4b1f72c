"""What devices send to the server, and the keys that name it by its content."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from fedasr.defenses.specs import Channel
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model
from fedasr.options.base import Options
from fedasr.planning.plan import Sample
from fedasr.plugins import Choice
from fedasr.storage.digests import store_key
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Task


@dataclass(frozen=True, eq=False)
class Conditions:
    """The conditions are all that decides an update, apart from the speech."""

    sent: GlobalModel
    """What the device is sent."""
    model: Choice
    model_settings: str
    local_training: LocalTraining
    channel: Channel
    hardware: Hardware
    seed: int
    round: int = 1
    draw: int = 0
    """Another number gives other noise."""

    @classmethod
    def of(
        cls,
        config: Options,
        model: Model,
        sent: GlobalModel,
        local_training: LocalTraining,
        channel: Channel,
        hardware: Hardware,
    ) -> "Conditions":
        settings = model.settings_digest
        return cls(sent, config.model, settings, local_training, channel, hardware, config.seed)

    def key(self, *content: object) -> str:
        training, hardware = asdict(self.local_training), asdict(self.hardware)
        facts = self.sent.hash, self.model_settings, training, hardware
        chance = self.seed, self.round, self.draw
        return store_key("update", facts, chance, self.channel.identity, content)


@dataclass(frozen=True, eq=False)
class Upload:
    """An upload is what reaches the server: one speaker's update, or the mean of a cohort's."""

    conditions: Conditions
    samples: tuple[Sample, ...]
    mates: tuple["Upload", ...] = ()
    """Updates from other weights, which a server that isolates cannot keep out of the sum."""

    @cached_property
    def key(self) -> str:
        content = [sample.content for sample in self.samples]
        return self.conditions.key(content, [mate.key for mate in self.mates])

    @cached_property
    def members(self) -> list["Upload"]:
        """Returns what its own speakers send, before any aggregation."""
        return [Upload(self.conditions, (sample,)) for sample in self.samples]

    @property
    def parts(self) -> list["Upload"]:
        """Returns all single updates that are in it."""
        return [*self.mates, *self.members]


def in_key_order(uploads: Iterable[Upload]) -> list[Upload]:
    """Returns each upload once. Keys are hashes of content, so the order owes nothing to labels."""
    by_key = {upload.key: upload for upload in uploads}
    return [by_key[key] for key in sorted(by_key)]


def tasks_for(updates: Iterable[Upload]) -> list[tuple[Task, GlobalModel]]:
    """Returns one task for all updates that differ only in what is done after the training."""
    tasks: dict[str, tuple[Task, GlobalModel]] = {}
    for update in updates:
        given, (sample,) = update.conditions, update.samples
        training = replace(given, channel=given.channel.on("audio", "model"))
        handles = tuple(utterance.handle for utterance in sample.utterances)
        task = Task(handles, given.model, given.local_training, given.round, {}, given.draw)
        task, _ = tasks.setdefault(training.key(sample.content), (task, given.sent))
        task.defenses[update.key] = given.channel
    return list(tasks.values())
