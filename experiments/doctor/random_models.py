"""Checkpoints of full size with random weights, so that no model hub is needed."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from fedasr.models.huggingface import quietly

_END, _START = "<|endoftext|>", "<|startoftranscript|>"


def save_wav2vec2_base(folder: Path, **sizes: object) -> None:
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps({letter: id_ for id_, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    _save(transformers.Wav2Vec2ForCTC, transformers.Wav2Vec2Config(**sizes), folder)


def save_whisper_tiny(folder: Path, **sizes: object) -> None:
    """It spells byte by byte, and leaves the rest of its vocabulary unused."""
    tokens = {token: id_ for id_, token in enumerate([*sorted(ByteLevel.alphabet()), _END])}
    tokenizer = transformers.WhisperTokenizer(vocab=tokens, merges=[], pad_token=_END)
    tokenizer.add_tokens([_START, "<|notimestamps|>"], special_tokens=True)
    tokenizer.set_prefix_tokens()
    extractor = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    settings = {
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], tokens[_END]),
        "decoder_start_token_id": tokenizer.convert_tokens_to_ids(_START),
        "vocab_size": 51_864,
        "begin_suppress_tokens": None,
    }
    config = transformers.WhisperConfig(**settings | sizes)
    _save(transformers.WhisperForConditionalGeneration, config, folder)


def _save(architecture: type, config: object, folder: Path) -> None:
    with quietly(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        architecture(config).save_pretrained(folder)
