from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch

from attacks.servers.catalog import build_trap
from fedasr.defenses.guard import Guard
from fedasr.defenses.specs import parse_defenses
from fedasr.hardware.machine import Hardware
from fedasr.models.families import open_model
from fedasr.models.weights import hash_weights, load_weights, shapes_of, trainable_weights
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from tests import tiny

TRAININGS = [LocalTraining(), LocalTraining("sgd", 1e-3)]


def melody(seed, seconds=1.2):
    """A note every tenth of a second, over a little noise."""
    rng = np.random.default_rng(seed)
    pitches = rng.uniform(150, 3000, round(10 * seconds)).repeat(1600)
    tone = np.sin(2 * np.pi * pitches.cumsum() / 16_000)
    return (0.3 * tone + 0.01 * rng.standard_normal(len(tone))).astype(np.float32)


class Device:
    def __init__(self, folder, defense=""):
        self.model = open_model(folder, "en")
        self.defenses = parse_defenses(defense, layout=self.model.layout)
        self.start = GlobalModel.build(self.model, self.defenses, 0)

    def trap(self, training=TRAININGS[0], **options):
        return build_trap(self.model, self.start, training, **options)

    def update(self, trap, clips, training=TRAININGS[0], precision="fp32"):
        network = self.model.load(0)
        self.defenses.alter_model(network, 0)
        load_weights(network, trap.weights)
        examples = cycle([self.model.example(clip, "red green") for clip in clips])
        train(self.model, network, examples, training, Hardware("cpu", precision), 0)
        return {name: t - trap.weights[name] for name, t in trainable_weights(network).items()}

    def likeness(self, rebuilt, true):
        """Of what the model takes in, as the small Whisper has only 16 bands."""
        one, other = (self.model.inputs(s)["input_features"][0, :, :110] for s in (rebuilt, true))
        return np.corrcoef(one.flatten(), other.flatten())[0, 1]


@pytest.fixture(scope="module")
def whisper(wide_whisper):
    return Device(wide_whisper)


@pytest.fixture(scope="module")
def biases(wide_whisper):
    return Device(wide_whisper, "biases")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A quarter of its MLP's units cover the clip."""
    return Device(tiny.save_whisper(tmp_path_factory.mktemp("roomy"), width=160))


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    sizes = {
        "conv_dim": (5, 40, 160),
        "conv_stride": (5, 8, 4),
        "hidden_size": 384,
        "num_conv_pos_embedding_groups": 8,
        "num_conv_pos_embeddings": 128,
        "num_hidden_layers": 1,
        "feat_proj_dropout": 0.1,
    }
    return Device(tiny.save_ctc(tmp_path_factory.mktemp("wav2vec2"), "wav2vec2", config=sizes))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("training", TRAININGS)
def test_whisper_trap_rebuilds_the_clip_and_its_length(whisper, training, precision):
    trap = whisper.trap(training)
    rebuilt = trap.rebuild(whisper.update(trap, [melody(0)], training, precision))
    assert whisper.likeness(rebuilt, melody(0)) > 0.98
    assert whisper.likeness(rebuilt, melody(1)) < 0.5
    assert abs(len(rebuilt) - len(melody(0))) < 500


@pytest.mark.parametrize("training", [LocalTraining(steps=4), LocalTraining("sgd", 1e-3, steps=4)])
def test_whisper_trap_hears_the_first_of_several_utterances(whisper, training):
    trap = whisper.trap(training)
    rebuilt = trap.rebuild(whisper.update(trap, [melody(0), melody(1)], training))
    assert whisper.likeness(rebuilt, melody(0)) > 0.98


def test_scaling_the_update_hides_nothing(whisper):
    trap = whisper.trap()
    update = {name: t / 1000 for name, t in whisper.update(trap, [melody(0)]).items()}
    assert whisper.likeness(trap.rebuild(update), melody(0)) > 0.98


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("training", TRAININGS)
def test_biases_alone_carry_the_clip(biases, training, precision):
    trap = biases.trap(training)
    rebuilt = trap.rebuild(biases.update(trap, [melody(0)], training, precision))
    assert biases.likeness(rebuilt, melody(0)) > 0.8
    assert biases.likeness(rebuilt, melody(1)) < 0.5


@pytest.mark.parametrize(
    ("training", "precision"), [(TRAININGS[0], "fp32"), (TRAININGS[1], "bf16")]
)
def test_wav2vec2_trap_rebuilds_the_waveform_through_dropout(wav2vec2, training, precision):
    # Longer than the windows at both ends together, so that the middle has to be stitched.
    clip, trap = melody(0, seconds=3), wav2vec2.trap(training)
    rebuilt = trap.rebuild(wav2vec2.update(trap, [clip], training, precision))
    assert len(clip) - 1000 < len(rebuilt) <= len(clip)
    assert np.corrcoef(rebuilt, clip[: len(rebuilt)])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("training", "precision"), [(TRAININGS[0], "bf16"), (TRAININGS[1], "fp32")]
)
def test_quiet_trap_hears_and_hardly_changes_the_model(roomy, training, precision):
    trap = roomy.trap(training, quiet=True)
    rebuilt = trap.rebuild(roomy.update(trap, [melody(0)], training, precision))
    assert roomy.likeness(rebuilt, melody(0)) > 0.7
    assert roomy.likeness(rebuilt, melody(1)) < 0.5
    network, outputs = roomy.model.load(0), []
    for weights in (roomy.start.weights, trap.weights):
        load_weights(network, weights)
        outputs.append(network(**roomy.model.example(melody(0), "red")).logits.detach().flatten())
    assert np.corrcoef(*outputs)[0, 1] > 0.99


@pytest.fixture(scope="module", params=["whisper", "biases", "wav2vec2", "roomy"])
def any_trap(request):
    device = request.getfixturevalue(request.param)
    return device, partial(device.trap, quiet=request.param == "roomy")


def test_an_update_without_speech_gives_short_finite_sound(any_trap):
    torch.manual_seed(0)
    trap = any_trap[1]()
    for size in (0, 1e-5, 1e30, np.nan):
        rebuilt = trap.rebuild({n: size * torch.randn_like(t) for n, t in trap.weights.items()})
        assert rebuilt.dtype == np.float32
        assert 0 < len(rebuilt) <= 32_000
        assert np.abs(rebuilt).max() <= 1


def test_a_trap_is_the_same_each_time_and_leaves_the_honest_weights_alone(any_trap):
    device, build = any_trap
    before, weights = hash_weights(device.start.weights), build().weights
    assert hash_weights(weights) == hash_weights(build().weights) != before
    assert hash_weights(device.start.weights) == before
    assert shapes_of(weights) == shapes_of(device.start.weights)
    assert all(tensor.dtype == torch.float32 for tensor in weights.values())


def test_the_guard_refuses_every_trap(any_trap):
    device, build = any_trap
    assert Guard(device.start.weights, device.start.trained).refusal(build().weights)


def test_whisper_trap_moves_to_the_layer_that_is_trained(wide_whisper):
    device = Device(wide_whisper, "freeze:train=encoder.layers.1")
    trap = device.trap()
    assert device.likeness(trap.rebuild(device.update(trap, [melody(0)])), melody(0)) > 0.98


def test_there_is_no_trap_where_it_could_not_work(models, wide_whisper):
    assert all(Device(folder).trap() is None for folder in models.values())
    assert Device(wide_whisper, "freeze:train=decoder").trap() is None
    assert Device(wide_whisper).trap(LocalTraining(steps=0)) is None
