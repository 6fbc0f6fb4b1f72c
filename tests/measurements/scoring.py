"""An attribute's attacks on features that come from memory, and not from files."""

from attacks.adversary import Adversary
from fedasr.hardware.machine import serial_operations
from fedasr.results.circumstances import Circumstances
from server.questions.evidence import Evidence


@serial_operations()
def scored(question, attacks, seen, load, layout):
    class InMemory(Adversary):
        def load(self, keys, featurizer):
            return load(keys, featurizer)

    circumstances = Circumstances(config={}, command="", model_hash="")
    return question.score(Evidence(InMemory(attacks, seen, None, layout), circumstances, []))
