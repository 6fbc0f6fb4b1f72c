"""Small randomly initialized checkpoints of each architecture."""

import json
import shutil
import string
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Metaspace

from fedasr.models.huggingface import quietly

WHISPER_SECONDS = 2
_CTC = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "conv_dim": (16, 16, 16),
    "conv_kernel": (10, 8, 8),
    "conv_stride": (5, 8, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
    "vocab_size": 32,
}
_MARKERS = ["<pad>", "<s>", "</s>", "<unk>", "|"]
_BODY = {key: _CTC[key] for key in list(_CTC)[:4]}


def vocabulary_of(letters):
    return {token: i for i, token in enumerate([*_MARKERS, *letters])}


def _ctc_tokenizer(folder, vocabulary=None, **options):
    vocabulary = vocabulary or vocabulary_of("'" + string.ascii_uppercase)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    return tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **options)


def _save(folder, kind, config):
    """Like the real Wav2Vec2 checkpoint, it lacks `masked_spec_embed`."""
    torch.manual_seed(0)
    network = kind.from_config(config)
    state = {k: v for k, v in network.state_dict().items() if "masked_spec_embed" not in k}
    with quietly():
        network.save_pretrained(folder, state_dict=state)
    return str(folder)


def save_ctc(folder, architecture, vocabulary=None, config=None, **tokenizer):
    tokenizer = _ctc_tokenizer(folder, vocabulary, **tokenizer)
    tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    # HuBERT-Large differs from Wav2Vec2-Base in where it normalizes.
    large = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
    settings = _CTC | (large if architecture == "hubert" else {}) | (config or {})
    return _save(folder, tf.AutoModelForCTC, tf.AutoConfig.for_model(architecture, **settings))


def save_w2v_bert(folder):
    extractor = tf.SeamlessM4TFeatureExtractor(feature_size=8, num_mel_bins=8)
    tf.Wav2Vec2BertProcessor(extractor, _ctc_tokenizer(folder)).save_pretrained(folder)
    config = tf.Wav2Vec2BertConfig(
        **_BODY, feature_projection_input_dim=16, vocab_size=32, add_adapter=True
    )
    return _save(folder, tf.AutoModelForCTC, config)


def _pieces(markers):
    """Subwords as SentencePiece makes them: no capitals, and `<unk>` for all else."""
    tokens = [*markers, "▁", "'", *string.ascii_lowercase, "▁a"]
    pieces = Tokenizer(BPE({t: i for i, t in enumerate(tokens)}, [("▁", "a")], unk_token="<unk>"))
    pieces.pre_tokenizer, pieces.decoder = Metaspace(), decoders.Metaspace()
    return pieces


def save_parakeet(folder):
    tokenizer = tf.ParakeetTokenizer(
        tokenizer_object=_pieces(["<unk>"]), unk_token="<unk>", pad_token="<pad>"
    )
    extractor = tf.ParakeetFeatureExtractor(feature_size=16)
    tf.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)
    encoder = _BODY | {"num_mel_bins": 16, "subsampling_conv_channels": 8}
    config = tf.ParakeetCTCConfig(
        vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, encoder_config=encoder
    )
    return _save(folder, tf.AutoModelForCTC, config)


def save_moonshine(folder):
    markers = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=_pieces(markers.values()), **markers)
    for part in (tokenizer, tf.Wav2Vec2FeatureExtractor(do_normalize=False)):
        part.save_pretrained(folder)
    sides = {"num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.MoonshineConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        tie_word_embeddings=False,
    )
    return _save(folder, tf.AutoModelForSpeechSeq2Seq, config)


def save_whisper(folder, width=16, layers=2):
    vocabulary = {
        token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])
    }
    tokenizer = tf.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_tokens(["<|startoftranscript|>", "<|notimestamps|>"], special_tokens=True)
    tokenizer.set_prefix_tokens()
    extractor = tf.WhisperFeatureExtractor(feature_size=16, chunk_length=WHISPER_SECONDS)
    tf.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    sides = {"layers": layers, "attention_heads": 2, "ffn_dim": 2 * width}
    config = tf.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 256),
        decoder_start_token_id=257,
        vocab_size=259,
        d_model=width,
        num_mel_bins=16,
        max_source_positions=50 * WHISPER_SECONDS,
        max_target_positions=64,
        begin_suppress_tokens=None,
    )
    torch.manual_seed(0)
    with quietly():
        tf.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def copy_of(model, folder, **config):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    amend(folder / "config.json", **config)
    return str(folder)


def amend(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | settings))
