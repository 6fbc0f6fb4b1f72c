"""Small randomly initialized checkpoints of each architecture."""

import json
import string

import torch
import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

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


def save_ctc(folder, architecture):
    """Like the real Wav2Vec2 checkpoint, it lacks `masked_spec_embed`."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    tokenizer = tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    # HuBERT-Large differs from Wav2Vec2-Base in where it normalizes.
    large = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
    config = tf.AutoConfig.for_model(
        architecture, **_CTC, **large if architecture == "hubert" else {}
    )
    torch.manual_seed(0)
    network = tf.AutoModelForCTC.from_config(config)
    state = {k: v for k, v in network.state_dict().items() if "masked_spec_embed" not in k}
    with quietly():
        network.save_pretrained(folder, state_dict=state)
    return str(folder)


def save_whisper(folder, width=16):
    vocabulary = {
        token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])
    }
    tokenizer = tf.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_tokens(["<|startoftranscript|>", "<|notimestamps|>"], special_tokens=True)
    tokenizer.set_prefix_tokens()
    extractor = tf.WhisperFeatureExtractor(feature_size=16, chunk_length=WHISPER_SECONDS)
    tf.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 2 * width}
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
