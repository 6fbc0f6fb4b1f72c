"""What a device refuses when the server of a secure sum does not follow the protocol."""

from copy import deepcopy
from itertools import combinations

import numpy as np
import pytest
from flwr.app import Message, RecordDict

import fedasr
from fedasr.defenses.ledger import create_or_describe
from fedasr.defenses.specs import parse_defenses
from fedasr.flower import primitives
from fedasr.flower.secure_aggregation import _delivered
from fedasr.flower.secure_sum import PACKET, Packet
from tests.secure_sum import fleet, record, stepping_app

SPEC = "distributed-dp:epsilon=1,cohort=3"
STAGES = ["setup", "share", "mask", "confirm", "unmask"]


class Server:
    """Follows the protocol up to a stage. `packets` is what it would send then."""

    def __init__(self, stage, nodes=5, prepare=lambda context: None):
        self.grid = fleet(stepping_app(fedasr.secure_mod(SPEC)), nodes)
        for context in self.grid.contexts.values():
            prepare(context)
        setup = Packet(stage="setup", terms=parse_defenses(SPEC).privacy_spec)
        self.packets = dict.fromkeys(self.grid.contexts, setup)
        for following in STAGES[1 : STAGES.index(stage) + 1]:
            said = {node: self.answer(node, packet) for node, packet in self.packets.items()}
            if following in ("mask", "unmask"):
                self.packets = _delivered(following, said)
            else:
                roster = {node: keys for p in said.values() for node, keys in p.roster.items()}
                packet = Packet(stage=following, roster=roster, members=list(said))
                self.packets = dict.fromkeys(said, packet)

    def send(self, node, packet, context=None):
        content = RecordDict({"arrays": record(w=np.ones(4000, "f4")), PACKET: packet.as_record()})
        reply = self.grid.client(
            Message(content, node, "train"), context or self.grid.contexts[node]
        )
        assert not self.grid.raised
        return reply

    def answer(self, node, packet):
        return Packet.read(self.send(node, packet))

    def refusal(self, **changes):
        """Why device 1 refuses its packet with these changes."""
        return self.send(1, self.packets[1].model_copy(update=changes)).error.reason


def only(sealed, *nodes):
    return {node: sealed[node] for node in nodes}


@pytest.mark.parametrize("kind", ["train", "train.tune"])
def test_a_server_without_the_wrapper_gets_nothing(kind):
    grid = fleet(stepping_app(fedasr.secure_mod(SPEC), action=kind[6:] or "default"), 1)
    (reply,) = grid.send_and_receive([Message(RecordDict({"arrays": record(w=[1.0])}), 1, kind)])
    assert "fedasr.SecureAggregation" in reply.error.reason


def test_a_server_with_another_spec_gets_nothing():
    weaker = parse_defenses("distributed-dp:epsilon=1,cohort=2").privacy_spec
    assert "is not this device's" in Server("setup").refusal(terms=weaker)


def test_too_few_devices_are_refused_at_each_stage():
    server = Server("share")
    assert "has 2 devices, and needs 3" in server.refusal(
        roster=only(server.packets[1].roster, 1, 2)
    )
    server = Server("mask")
    assert "needs 3" in server.refusal(sealed=only(server.packets[1].sealed, 1, 2))
    assert "needs 3" in Server("confirm").refusal(members=[1, 2, 2, 2])


def test_a_round_cannot_be_split_in_two_sums():
    assert "has 3 devices, and needs 4" in Server("confirm", nodes=6).refusal(members=[1, 2, 3])


def test_a_roster_cannot_be_padded_with_copies():
    server = Server("share")
    roster = server.packets[1].roster
    padded = Packet(stage="share", roster={1: roster[1], 2: roster[2], 3: roster[2]})
    first, second = (server.answer(node, padded).sealed[1] for node in (1, 2))
    reply = server.send(1, Packet(stage="mask", sealed={1: first, 2: second, 3: second}))
    assert "altered" in reply.error.reason


def test_devices_that_were_given_different_rosters_do_not_train():
    server = Server("share")
    whole = server.packets[1]
    short = Packet(stage="share", roster=only(whole.roster, 1, 2, 3))
    said = {node: server.answer(node, short if node == 2 else whole) for node in (1, 2, 3)}
    assert "told of another round" in server.send(1, _delivered("mask", said)[1]).error.reason


def test_one_device_cannot_be_in_a_sum_again_through_another_run():
    server = Server("mask", prepare=lambda c: setattr(c, "run_id", 1 + (c.node_id == 2)))
    assert "told of another round" in server.refusal()


def test_a_message_cannot_be_forged_or_taken_from_an_earlier_stage():
    server = Server("mask")
    sealed = server.packets[1].sealed
    assert "altered" in server.refusal(sealed=sealed | {2: sealed[3]})
    server = Server("mask")
    server.answer(1, server.packets[1])
    server.answer(1, Packet(stage="confirm", members=[1, 2, 3, 4, 5]))
    assert "0 devices have confirmed" in server.refusal(stage="unmask")


def test_no_share_is_given_for_a_list_that_no_quorum_has_confirmed():
    server = Server("unmask")
    assert "2 devices have" in server.refusal(sealed=only(server.packets[1].sealed, 1, 2))


def test_no_share_is_given_if_devices_confirmed_different_lists():
    server, lists = Server("confirm"), {1: [1, 2, 3], 2: [1, 2, 4], 3: [1, 3, 5]}
    said = {n: server.answer(n, Packet(stage="confirm", members=m)) for n, m in lists.items()}
    asked = Packet(stage="unmask", sealed={n: each.sealed[1] for n, each in said.items()})
    assert "1 devices have confirmed" in server.send(1, asked).error.reason


@pytest.mark.parametrize("stage", STAGES[1:])
def test_no_stage_is_answered_twice(stage):
    server = Server(stage)
    server.answer(1, server.packets[1])
    assert f"the stage {stage}" in server.refusal()


def test_after_its_shares_a_device_confirms_no_other_list():
    server = Server("unmask")
    assert len(server.answer(1, server.packets[1]).shares) == 5
    assert "no round" in server.refusal(stage="confirm", members=[1, 2, 3])


@pytest.mark.parametrize(("reached", "asked"), [(1, 2), (1, 3), (2, 3), (2, 4), (3, 4)])
def test_no_stage_can_be_skipped(reached, asked):
    assert "cannot follow" in Server(STAGES[reached]).refusal(stage=STAGES[asked])


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_stale_copy_of_the_context_answers_nothing(stage, tmp_path):
    def on_disk(context):
        create_or_describe(folder := tmp_path / str(context.node_id))
        context.node_config["fedasr-budget"] = str(folder)

    server = Server(stage, prepare=on_disk)
    assert not server.send(1, server.packets[1], deepcopy(server.grid.contexts[1])).has_error()
    assert "answered before" in server.refusal()


def test_a_device_pays_before_it_trains_and_joins_no_round_that_it_cannot_pay_for():
    setup = Server("setup").packets[1]
    assert not Server("mask").send(1, setup).has_error()
    assert "epsilon was spent on 1 update" in Server("confirm").send(1, setup).error.reason


def test_without_the_seeds_even_the_sum_of_all_masked_updates_is_uniform():
    server = Server("mask")
    replies = [server.send(node, packet) for node, packet in server.packets.items()]
    masked = [reply.content["masked"]["0"].numpy() for reply in replies]
    for values in (masked[0], sum(masked)):
        assert np.unpackbits(values.view("u1")).mean() == pytest.approx(0.5, abs=0.006)


def test_a_mask_is_chacha20_under_the_whole_key():
    # RFC 8439, appendix A.1, test vector 1.
    assert primitives.mask(bytes(32), 1).tobytes().hex() == "76b8e0ada0f13d90"
    # Flower folds both of these keys to the same 32 bits.
    assert primitives.mask(bytes(32), 1) != primitives.mask(b"\1" * 32, 1)


def test_a_secret_takes_its_threshold_of_shares_and_no_fewer():
    secret, points = primitives.new_secret(), [3, 5, 8, 499, 500]
    shares = dict(zip(points, primitives.split(secret, 3, points), strict=True))
    for count in range(1, 6):
        for some in combinations(shares.items(), count):
            assert (primitives.combine(dict(some)) == secret) == (count >= 3)
