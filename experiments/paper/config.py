"""The options of a reproduction."""

from pathlib import Path

from pydantic import Field

from fedasr.config import CorpusSpec, Count, Folder, Names, Validated

PASSED_ON = ("precision", "engine", "device", "workers", "gpu_share", "threads", "seed")
"""The options that every audit of a reproduction gets."""


class ReproduceConfig(Validated):
    out: Folder = Field(description="The folder for the results.")
    saa: Path | None = Field(None, description="The Speech Accent Archive's folder.")
    ravdess: Path | None = Field(None, description="RAVDESS's folder.")
    torgo: Path | None = Field(None, description="TORGO's folder.")
    wer_corpus: CorpusSpec | None = Field(
        None, description="Speech with other text, for the WER around fine-tuning."
    )
    wer_utterances: Count = Field(300, description="At most this many of its utterances.")
    model: Names = Field(
        (), description="Default: the paper's three. All but table1 use the first alone."
    )
    max_per_class: Count | None = Field(None, description="Run with fewer speakers, for speed.")
    epochs: Count = Field(1, description="Of the fine-tuning. The paper does not give it.")

    def corpus(self, name: str) -> str | None:
        folder = getattr(self, name)
        return folder and f"{name}:{folder.expanduser().resolve()}"
