"""What fine-tuning does to the word error rate on text that it has not seen."""

from fedasr.corpora.catalog import read_corpus
from fedasr.digests import digest
from fedasr.evaluation.wer import WordErrors, speech_digest, word_errors
from fedasr.models.checkpoint import Checkpoint
from fedasr.models.weights import hash_weights, weights_of
from fedasr.planning.selection import Selector, in_turns
from fedasr.reproduction import WerChange
from fedasr.store import Store
from fedasr.training.hardware import detect_hardware
from server.preparation import Prepared


def wer_change(prepared: Prepared, corpus: str, most: int) -> WerChange | None:
    """From the audit's stale model to its model."""
    config = prepared.config
    hardware = detect_hardware(config.precision, config.device)
    selector = Selector(prepared.checkpoint.family, config.seed)
    utterances = in_turns(selector.by_speaker(read_corpus(corpus).utterances))[:most]
    if not (utterances and prepared.stale_checkpoint):
        return None

    def measure(checkpoint: Checkpoint) -> WordErrors:
        network = checkpoint.load(config.seed).to(hardware.device)
        key = digest(hash_weights(weights_of(network)), speech_digest(utterances), repr(hardware))
        return Store().remembered(
            key, WordErrors, lambda: word_errors(network, checkpoint.family, utterances, hardware)
        )

    before, after = measure(prepared.stale_checkpoint), measure(prepared.checkpoint)
    return WerChange(
        before=before.rate,
        after=after.rate,
        change_ci95=after.interval(minus=before),
        words=sum(before.words),
        speakers=len(set(before.speakers)),
    )
