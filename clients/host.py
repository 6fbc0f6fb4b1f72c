"""A node that hosts many simulated speakers, and trains for one of them at a time."""

from collections.abc import Sequence

from fedasr.audio import read_audio
from fedasr.config import AuditConfig
from fedasr.corpora.catalog import read_corpus
from fedasr.digests import derive_seed
from fedasr.errors import UnusableUtterance
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.weights import RunningMean, Weights, load_weights, weights_of
from fedasr.training.hardware import detect_hardware, prepare_process
from fedasr.training.local import train
from fedasr.training.task import Reply, Task


class Host:
    """Nothing carries over from one speaker to the next: each starts from the weights sent."""

    def __init__(self, config: AuditConfig) -> None:
        prepare_process(config.threads)
        self._seed = config.seed
        self._hardware = detect_hardware(config.precision)
        checkpoint = Checkpoint(config.model, config.language)
        self._family = checkpoint.family
        self._network = checkpoint.load(config.seed).to(self._hardware.device)
        self._buffers = {name: buffer.clone() for name, buffer in self._network.named_buffers()}
        self._utterances = {
            utterance.handle: utterance
            for spec in filter(None, (config.corpus, config.shadow_corpus))
            for utterance in read_corpus(spec, config.columns).utterances
        }

    def run(self, task: Task, global_weights: Weights) -> Reply:
        """The reply's weights are valid until the next call."""
        if len(task.members) == 1:
            return self._train(task.members[0], task, global_weights)
        # Secure aggregation, simulated as ideal: only the cohort's mean leaves the node.
        mean, losses = RunningMean(global_weights), []
        for handles in task.members:
            reply = self._train(handles, task, global_weights)
            mean.add(reply.weights, reply.examples)
            losses.append(reply.loss)
        return Reply(mean.finish(), sum(map(len, task.members)), sum(losses) / len(losses))

    def _train(self, handles: Sequence[str], task: Task, global_weights: Weights) -> Reply:
        examples, content = [], []
        for handle in handles:
            if not (utterance := self._utterances.get(handle)):
                raise UnusableUtterance("the client's corpus does not have it")
            audio = read_audio(utterance)
            samples = audio.at_rate(self._family.sample_rate)
            examples.append(self._family.example(samples, utterance.text))
            content.append((audio.recording.digest, utterance.text))
        load_weights(self._network, global_weights)
        for name, buffer in self._network.named_buffers():
            buffer.copy_(self._buffers[name])
        seed = derive_seed(self._seed, task.round, content)
        loss = train(self._network, examples, task.recipe, self._hardware, seed)
        return Reply(weights_of(self._network), len(examples), loss)
