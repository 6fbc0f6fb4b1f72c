import hashlib
import random
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from fedasr.corpora.audio import FINGERPRINT_BITS, Recording, read_audio
from fedasr.corpora.utterances import Utterance
from fedasr.errors import UnusableUtterance
from fedasr.planning.plan import Selector
from fedasr.planning.sources import AudioSummary, Source
from tests.speech import voice

RATE = 16_000
SPEECH = voice("a", seconds=3.3)


def read(path, **place):
    return read_audio(Utterance(path, "a", "a", **place))


def encode(path, codec, samples, rate, **options):
    with av.open(str(path), "w", options=options) as container:
        track = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*track.encode(frame), *track.encode(None)])
    return path


def agreement(one, other):
    length = min(len(one), len(other))
    return np.corrcoef(one[:length], other[:length])[0, 1]


def digest_in_0_1_0(path, start=0.0, end=None):
    with soundfile.SoundFile(path) as file:
        rate = file.samplerate
        first, last = round(start * rate), file.frames if end is None else round(end * rate)
        file.seek(first)
        samples = file.read(last - first, dtype="float32", always_2d=True).mean(axis=1)
    return hashlib.sha256(f"{rate}:".encode() + samples.tobytes()).hexdigest()


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    ("suffix", "subtype", "rate"),
    [
        *(("wav", subtype, 44_100) for subtype in ("PCM_16", "PCM_24", "FLOAT", "ULAW")),
        *(("mp3", None, rate) for rate in (8000, 16_000, 44_100)),
        ("flac", None, 22_050),
        ("ogg", "VORBIS", 16_000),
        ("ogg", "OPUS", 16_000),
        ("aiff", None, 16_000),
    ],
)
def test_what_0_1_0_read_keeps_its_digest(tmp_path, suffix, subtype, rate, channels):
    samples = np.stack([voice(channel, seconds=1.013, rate=rate) for channel in range(channels)], 1)
    soundfile.write(path := tmp_path / f"a.{suffix}", samples, rate, subtype)
    assert read(path).recording.digest == digest_in_0_1_0(path)
    assert read(path, start=0.2, end=1.0).recording.digest == digest_in_0_1_0(path, 0.2, 1.0)
    assert read(path, end=1.0).recording.digest == digest_in_0_1_0(path, end=1.0)


@pytest.mark.parametrize("suffix", ["ogg", "mp3"])
def test_no_length_makes_an_encoders_padding_look_like_more_speech(tmp_path, suffix):
    for frames in range(24_000, 27_000, 250):
        soundfile.write(path := tmp_path / f"{frames}.{suffix}", SPEECH[:frames], 44_100)
        assert read(path).recording.digest == digest_in_0_1_0(path)


def test_a_digest_is_the_one_that_0_1_0_gave(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", np.arange(8000, dtype=np.int16), 8000)
    assert read(path).recording.digest.startswith("4d65f7f0b20ac463c29c70c9")


def test_real_recordings_keep_their_digests(real_data):
    for path in [
        *(real_data / "saa" / "recordings").glob("a*1.mp3"),
        *real_data.glob("originals/*"),
    ]:
        assert read(path).recording.digest == digest_in_0_1_0(path)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.m4a", "aac", {}),
        ("a.m4a", "alac", {}),
        ("a.webm", "libopus", {}),
        ("a.webm", "libopus", {"live": "1"}),  # As a browser records it, without a length.
        ("a.3gp", "aac", {}),
    ],
)
def test_a_phones_recording_is_read_whole(tmp_path, name, codec, options):
    spoken = voice("a", seconds=1.5, rate=48_000)
    audio = read(encode(tmp_path / name, codec, spoken, 48_000, **options))
    assert audio.recording.seconds == pytest.approx(1.5, abs=0.03)
    assert agreement(audio.samples, spoken) > 0.97


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.mka", "flac")])
def test_a_late_slice_of_it_is_found_by_seeking(tmp_path, name, codec):
    path = encode(tmp_path / name, codec, voice("a", seconds=34, rate=8000), 8000)
    part = read(path, start=32.0, end=33.0).samples
    assert len(part) == 8000
    assert agreement(part, read(path).samples[32 * 8000 :]) > 0.999


def with_length(wav, length):
    return (
        wav[:4]
        + struct.pack("<I", min(36 + length, 2**32 - 1))
        + wav[8:40]
        + struct.pack("<I", length)
        + wav[44:]
    )


def with_flac_length(flac, frames):
    return flac[:22] + struct.pack(">I", frames) + bytes(16) + flac[42:]


@pytest.mark.parametrize(
    ("suffix", "altered"),
    [
        ("wav", lambda wav: with_length(wav, 0)),
        ("wav", lambda wav: with_length(wav, 32_000)),
        ("wav", lambda wav: with_length(wav, 2**31 - 2)),
        ("wav", lambda wav: with_length(wav, 2**32 - 1)),
        ("wav", lambda wav: wav + b"LIST" + struct.pack("<I", 4) + b"INFO"),
        ("wav", lambda wav: wav + b"TAG" + b"title".ljust(125)),
        ("wav", lambda wav: wav + bytes(4000)),
        ("flac", lambda flac: with_flac_length(flac, 0)),
        ("flac", lambda flac: with_flac_length(flac, RATE)),
    ],
)
def test_a_header_that_lies_or_a_tag_changes_no_sample(tmp_path, suffix, altered):
    soundfile.write(honest := tmp_path / f"a.{suffix}", SPEECH, RATE)
    (lying := tmp_path / f"b.{suffix}").write_bytes(altered(honest.read_bytes()))
    assert read(lying).recording == read(honest).recording


def test_a_title_that_is_not_utf_8_changes_no_sample(tmp_path):
    with soundfile.SoundFile(tagged := tmp_path / "a.flac", "w", RATE, 1) as file:
        file.title = "cafe"
        file.write(SPEECH)
    (latin := tmp_path / "b.flac").write_bytes(tagged.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert latin.read_bytes() != tagged.read_bytes()
    assert read(latin).recording == read(tagged).recording


def test_an_mp3_from_a_pipe_is_not_cut_at_its_estimated_length(tmp_path):
    fading = SPEECH * np.where(np.arange(len(SPEECH)) < RATE / 2, 1, 1e-3).astype(np.float32)
    soundfile.write(
        path := tmp_path / "a.mp3", fading, RATE, bitrate_mode="VARIABLE", compression_level=0.3
    )
    mp3 = path.read_bytes()
    path.write_bytes(mp3[mp3.index(mp3[:2], 4) :])
    assert soundfile.info(path).duration < 3
    assert read(path).recording.seconds == pytest.approx(3.3, abs=0.04)
    assert agreement(read(path).samples, fading) > 0.99


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_files_that_were_joined_are_read_to_the_end(tmp_path, suffix):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.{suffix}", voice(name, seconds=2), RATE)
    joined = b"".join((tmp_path / f"{name}.{suffix}").read_bytes() for name in "ab")
    (path := tmp_path / f"both.{suffix}").write_bytes(joined)
    assert read(path).recording.seconds == pytest.approx(4, abs=0.25)


@pytest.mark.parametrize("subtype", ["GSM610", "G721_32"])
def test_a_telephones_codec_is_read_though_it_cannot_seek(tmp_path, subtype):
    soundfile.write(path := tmp_path / "a.wav", SPEECH[::2], 8000, subtype)
    whole = read(path)
    assert whole.recording.seconds == pytest.approx(3.3, abs=0.03)
    assert np.array_equal(read(path, start=1.5, end=2.0).samples, whole.samples[12_000:16_000])


def test_a_voice_memo_in_amr_and_a_call_in_sphere_are_read(tmp_path):
    frames = (b"\x3c" + random.Random(number).randbytes(31) for number in range(50))
    (memo := tmp_path / "a.amr").write_bytes(b"#!AMR\n" + b"".join(frames))
    soundfile.write(call := tmp_path / "a.sph", SPEECH[:8000], 8000, "ULAW", format="NIST")
    assert [read(path).recording.seconds for path in (memo, call)] == [1, 1]


def test_a_named_channel_is_read_alone_and_opposite_ones_do_not_cancel(tmp_path):
    other = voice("b", 500, seconds=3.3)
    soundfile.write(call := tmp_path / "call.wav", np.stack([other, SPEECH], 1), RATE, "FLOAT")
    soundfile.write(wired := tmp_path / "wired.wav", np.stack([SPEECH, -SPEECH], 1), RATE, "FLOAT")
    assert np.array_equal(read(call, channel=1).samples, SPEECH)
    assert np.array_equal(read(wired).samples, SPEECH)
    with pytest.raises(UnusableUtterance, match="no channel 2"):
        read(call, channel=2)


@pytest.mark.parametrize(
    ("start", "end", "reason"),
    [(1.0, 9.0, "past the end"), (9.0, None, "past the end"), (2.0, 1.0, "does not end after")],
)
def test_a_slice_that_is_not_all_there_is_not_used(tmp_path, start, end, reason):
    soundfile.write(path := tmp_path / "a.wav", SPEECH, RATE)
    with pytest.raises(UnusableUtterance, match=reason):
        read(path, start=start, end=end)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.raw", (SPEECH * 2**15).astype("<i2").tobytes()),
        ("a.m4a", b""),
        ("a.wav", b"RIFF"),
        ("a.m4a", b"ffconcat version 1.0\nfile real.wav\n"),
    ],
    ids=["headerless", "empty", "cut in its header", "a playlist"],
)
def test_what_is_no_recording_is_skipped_with_the_cause(tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    soundfile.write("real.wav", SPEECH, RATE)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnusableUtterance, match="not readable as audio"):
        read(tmp_path / name)


def test_a_recording_is_measured_once_and_again_when_it_changes(tmp_path, monkeypatch):
    decoded = []
    monkeypatch.setattr(
        "fedasr.planning.sources.read_audio", lambda u: decoded.append(u) or read_audio(u)
    )
    soundfile.write(path := tmp_path / "a.wav", SPEECH, RATE)
    whole, part = Utterance(path, "a", "a"), Utterance(path, "a", "a", start=1.0)
    first = Source().measure(whole)
    assert (Source().measure(whole), len(decoded)) == (first, 1)
    assert Source().measure(part).recording.seconds == pytest.approx(2.3)
    soundfile.write(path, SPEECH[::-1], RATE)
    assert Source().measure(whole).recording != first.recording


def test_a_copy_is_found_among_many_recordings_and_nothing_else_is_compared():
    prints = [random.Random(number).getrandbits(FINGERPRINT_BITS) for number in range(500)]
    prints += [prints[3] ^ (2**100 - 1), prints[499] ^ 1]
    source = SimpleNamespace(
        measure=lambda u: AudioSummary(Recording(u.text, 1, RATE, "WAV"), [], prints[int(u.text)]),
        confirms_copy=Mock(return_value=True),
    )
    selector = Selector(Mock(), 0, source)
    clips = [Utterance(Path(f"{number}.wav"), str(number), "ann") for number in range(502)]
    assert len(selector.check_speaker("ann", clips)) == 500
    assert [(skip.path, skip.reason.split()[4]) for skip in selector.skips] == [
        ("500.wav", "3.wav,"),
        ("501.wav", "499.wav,"),
    ]
    assert source.confirms_copy.call_count == 2


def test_an_id_whose_speech_is_anothers_at_another_speed_is_left_out(tmp_path):
    clips = {
        ("ann", 0): SPEECH,
        ("bo", 0): voice("b", seconds=3.3),
        ("cy", 0): resample_poly(SPEECH, 10, 11),
        ("cy", 1): voice("c"),
        ("dee", 0): 0.5 * resample_poly(SPEECH, 10, 9),
    }
    for (speaker, take), samples in clips.items():
        soundfile.write(tmp_path / f"{speaker}{take}.flac", samples, RATE)
    selector, kept = Selector(Mock(), 0), []
    for speaker in ("ann", "bo", "cy", "dee"):
        files = sorted(tmp_path.glob(f"{speaker}?.flac"))
        kept += selector.check_speaker(speaker, [Utterance(file, "a", speaker) for file in files])
    assert [utterance.speaker for utterance in kept] == ["ann", "bo"]
    copy = f"the same audio as {tmp_path / 'ann0.flac'}, altered"
    assert [s.reason for s in selector.skips] == [copy, "its speaker is a copy of 'ann'", copy]


@pytest.mark.parametrize("scale", [2**15, 2**23, 2**31])
def test_floats_that_hold_integers_are_scaled(tmp_path, scale):
    soundfile.write(path := tmp_path / "a.wav", SPEECH * scale, RATE, subtype="FLOAT")
    assert np.array_equal(read(path).samples, SPEECH)


@pytest.mark.parametrize(("scale", "reason"), [(1e15, "no known scale"), (2**-15, "silent")])
def test_floats_on_another_scale_are_skipped(tmp_path, scale, reason):
    soundfile.write(path := tmp_path / "a.wav", SPEECH * scale, RATE, subtype="FLOAT")
    with pytest.raises(UnusableUtterance, match=reason):
        read(path)


def test_a_slice_in_another_unit_is_told_so(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", SPEECH, RATE)
    with pytest.raises(UnusableUtterance, match="look like samples or milliseconds"):
        read(path, start=500, end=2500)


def test_a_recording_with_too_many_samples_is_not_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr("fedasr.corpora.audio._MOST_VALUES", 7 * len(SPEECH))
    soundfile.write(path := tmp_path / "a.flac", np.tile(SPEECH[:, None], 8), RATE)
    with pytest.raises(UnusableUtterance, match="too large to decode: 8 channels"):
        read(path)


def test_an_odd_rate_is_resampled_without_a_huge_kernel(tmp_path, monkeypatch):
    monkeypatch.delattr("torchaudio.functional.resample")
    soundfile.write(path := tmp_path / "a.wav", voice("a", rate=44_101), 44_101)
    assert agreement(read(path).at_rate(RATE), voice("a")) > 0.99
