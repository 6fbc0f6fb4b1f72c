import pytest
import safetensors.torch
import torch

import fedasr
from fedasr.defenses.grammar import Step
from fedasr.defenses.in_training import fit_bases
from fedasr.errors import InputError
from fedasr.models.weights import hash_weights
from fedasr.storage.sealed import sealed


def without_a_checksum(bases):
    """As release 0.2.0 wrote it."""
    tensors = {name: tensor.contiguous() for name, tensor in bases.items()}
    return safetensors.torch.save(tensors, {"fedasr-subspace": "1"})


def with_a_sha_256(bases):
    """As release 0.3.0 wrote it."""
    tensors = {name: bases[name].contiguous() for name in sorted(bases)}
    return safetensors.torch.save(tensors, {"fedasr-subspace": hash_weights(tensors)})


@pytest.mark.parametrize("write", [sealed, with_a_sha_256, without_a_checksum])
def test_a_file_opens_whole_and_is_refused_with_a_thousand_bytes_zeroed(write, tmp_path):
    gradient = torch.randn(384, 96, generator=torch.Generator().manual_seed(0))
    bases, path = fit_bases([{"0": gradient}], 64), tmp_path / "bases"

    def opened(content):
        path.write_bytes(content)
        network = torch.nn.Sequential(torch.nn.Linear(96, 384))
        fedasr.defend_model(network, str(Step.of("subspace", file=path)))
        return network[0]

    layer = opened(whole := write(bases))
    assert layer.lora_out.weight.equal(bases["0.U"])
    assert layer.lora_in.weight.equal(bases["0.V"])
    for start in [*range(0, len(whole) - 1000, 2999), len(whole) - 1000]:
        with pytest.raises(InputError, match="no subspace"):
            opened(whole[:start] + bytes(1000) + whole[start + 1000 :])
