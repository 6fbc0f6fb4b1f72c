"""A small federation without speech, whose devices send what a test tells them to."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedasr.flower.messages import as_weights

SHAPES = {"conv.weight": (64, 24), "conv.bias": (64,), "head.weight": (32, 64), "head.bias": (32,)}


def drawn(seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return {name: scale * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def gradient(seed, norm=0.1):
    """Of rank one in each matrix, as of one frame of speech."""
    step = {n: t[:, :1] * t[:1] if t.ndim == 2 else t for n, t in drawn(seed).items()}
    length = torch.cat([t.flatten() for t in step.values()]).norm()
    return {name: t * norm / length for name, t in step.items()}


def plus(*parts):
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def sent_in(message):
    return dict(as_weights(message.content["arrays"]))


def reply_with(message, arrays, **records):
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content | records), reply_to=message)


def as_sum(message, mean, devices):
    """What a secure sum hands the strategy in one device's name."""
    return reply_with(message, mean, **{"fedasr-sum": ConfigRecord({"devices": devices})})
