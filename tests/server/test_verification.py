import json
import shutil
from itertools import count

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

import fedasr
from attacks.live.folder import CaptureFolder
from fedasr.defenses.specs import parse_defenses
from fedasr.flower.messages import SPEC
from fedasr.report.render import render
from server.captures.verification import verify_capture
from tests import secure_sum
from tests.federation import as_sum, drawn, gradient, plus, reply_with, sent_in
from tests.grid import DirectGrid

SUMMED = "distributed-dp:epsilon=3,norm=0.1,cohort=4,updates=2"
LOCAL = "local-dp:epsilon=3,norm=0.1,updates=2"
NOISE, SUMS, HEARD = "The noise has", "The server saw only aggregates", "The whole run"


@pytest.fixture
def capture(tmp_path):
    def capture(
        spec=SUMMED,
        scale=1.0,
        is_summed=None,
        alter=lambda update, node: update,
        lost=(),
        nodes=4,
        num_rounds=2,
        extras=None,
        evaluation=None,
        named=None,
        **options,
    ):
        is_summed = "cohort" in spec if is_summed is None else is_summed
        deviation, calls = scale * parse_defenses(spec).privacy.deviation, count()
        alive = [node for node in range(1, nodes + 1) if node not in lost]

        def update(node, number):
            return alter(plus(gradient(0), drawn(100 * number + node, deviation)), node)

        def client(message, context):
            reply = unnamed(message, context)
            if named != "" and reply.has_content() and reply.content.array_records:
                reply.content[SPEC] = ConfigRecord(
                    {"spec": parse_defenses(named or spec).privacy_spec}
                )
            return reply

        def unnamed(message, context):
            if message.metadata.message_type == "evaluate":
                metrics = MetricRecord({"num-examples": 1} | (evaluation or {}))
                return Message(RecordDict({"metrics": metrics}), reply_to=message)
            number, start = next(calls) // nodes + 1, sent_in(message)
            if context.node_id in lost:
                return Message(Error(1, "gone"), reply_to=message)
            if not is_summed:
                own = update(context.node_id, number)
                return reply_with(message, plus(start, own), **extras or {})
            total = plus(*(update(node, number) for node in alive))
            mean = {name: tensor / len(alive) for name, tensor in total.items()}
            return as_sum(message, plus(start, mean), len(alive))

        adversary = fedasr.PassiveAdversary(FedAvg(), out=tmp_path / "c", attack="gram", **options)
        adversary.start(DirectGrid(client, nodes), ArrayRecord(drawn(0)), num_rounds=num_rounds)
        return CaptureFolder.latest(tmp_path / "c").path

    return capture


@pytest.fixture
def faults(tmp_path):
    def faults(folder, spec=SUMMED):
        result = verify_capture(folder, spec, tmp_path / "out")
        failed = [f"{check.claim}: {check.finding}" for check in result.checks if not check.passed]
        assert result.passed == (not failed)
        return failed

    return faults


def only(found, *phrases):
    return len(found) == 1 and all(phrase in found[0] for phrase in phrases)


def test_a_sound_run_passes_with_the_noise_of_its_mean(capture, tmp_path):
    result = verify_capture(capture(nodes=10, lost=[3]), SUMMED, tmp_path / "out")
    # One release at epsilon 3 and delta 1e-5 takes 1.3906 times the sensitivity.
    share = 2 * 0.1 * 1.3906 * 2**0.5 / 4**0.5
    assert (result.passed, result.summed, result.without_update) == (True, True, 2)
    assert result.noise_expected == pytest.approx(share / 9**0.5, rel=1e-3)
    assert result.noise_measured == pytest.approx(result.noise_expected, rel=0.03)


class OwnAggregation(FedAvg):
    def aggregate_train(self, server_round, replies):
        return None, None


@pytest.mark.parametrize(
    ("is_outside", "kind", "sends"),
    [
        (True, FedAvg, "weights"),
        (True, OwnAggregation, "differences"),
        (False, FedAvg, "differences"),
        (False, OwnAggregation, "weights"),
    ],
)
def test_the_secure_sum_passes_in_either_order(faults, tmp_path, is_outside, kind, sends):
    def listen(strategy):
        return fedasr.PassiveAdversary(strategy, out=tmp_path / "c", sends=sends)

    def protect(strategy):
        return fedasr.SecureAggregation(strategy, SUMMED)

    app = secure_sum.stepping_app(fedasr.secure_mod(SUMMED, sends=sends), sends)
    strategy = listen(protect(kind())) if is_outside else protect(listen(kind()))
    strategy.start(secure_sum.fleet(app, 5, {2: "mask"}), ArrayRecord(drawn(0)), num_rounds=2)
    sums = [e for e in CaptureFolder.latest(tmp_path / "c").entries() if not e.failure]
    assert [sorted(entry.senders) for entry in sums] == [list("1345")] * 2
    assert faults(tmp_path / "c") == []


def test_local_dp_passes_without_a_sum(capture, tmp_path):
    result = verify_capture(capture(LOCAL), LOCAL, tmp_path / "out")
    assert (result.passed, result.summed) == (True, False)


@pytest.mark.parametrize("spec", [SUMMED, LOCAL])
@pytest.mark.parametrize("scale", [0, 0.5, 0.9, 2])
def test_noise_of_another_size_fails(capture, faults, spec, scale):
    assert only(faults(capture(spec, scale), spec), NOISE)


def test_updates_in_the_clear_or_in_a_small_sum_fail(capture, faults):
    assert only(faults(capture(is_summed=False)), SUMS, "has 1 device.")
    assert only(faults(capture(lost=[1])), SUMS, "has 3 devices.")


def test_one_small_array_without_noise_on_one_device_is_named(capture, faults):
    def alter(update, node):
        return update | ({"head.bias": gradient(0)["head.bias"]} if node == 2 else {})

    assert only(faults(capture(LOCAL, alter=alter), LOCAL), "the array head.bias")


def test_an_array_that_no_device_changes_needs_no_noise(capture, faults):
    frozen = capture(alter=lambda update, _: update | {"head.bias": torch.zeros(32)})
    assert faults(frozen) == []


def test_steps_that_only_have_the_size_of_the_noise_fail(capture, faults):
    deviation = parse_defenses(LOCAL).privacy.deviation
    steps = capture(LOCAL, alter=lambda u, _: {n: t.sign() * deviation for n, t in u.items()})
    assert only(faults(steps, LOCAL), "not Gaussian")


def test_noise_that_the_updates_could_stand_in_for_does_not_pass(capture, faults):
    faint = "local-dp:epsilon=20000,norm=0.1,updates=2"
    assert only(faults(capture(faint, scale=0.5), faint), NOISE)


def test_a_larger_clipping_norm_with_the_same_noise_fails_by_its_name(capture, faults):
    theirs = "local-dp:epsilon=55.88,norm=1,updates=2"
    deviations = [parse_defenses(spec).privacy.deviation for spec in (theirs, LOCAL)]
    assert deviations[0] == pytest.approx(deviations[1], rel=0.01)
    assert only(faults(capture(theirs), LOCAL), "Replies name local-dp:epsilon=55.88")


def test_a_sum_without_certificates_does_not_pass_for_one_with(capture, faults):
    assert only(faults(capture(), f"secure-agg:cohort=4,enrolled=true+{SUMMED}"), "Replies name")


def test_it_says_where_it_cannot_tell_and_what_would_help(capture, tmp_path):
    def finding(folder, spec):
        result = verify_capture(folder, spec, tmp_path / "out")
        assert (result.verdict, result.passed) == ("inconclusive", False)
        return result.headline

    assert "Capture again" in finding(capture(named=""), SUMMED)
    # The mean of a large round has little noise beside the updates.
    faint = SUMMED.replace("epsilon=3", "epsilon=30000")
    assert "cannot tell whether the noise" in (said := finding(capture(faint), faint))
    assert "smaller cohort" in said


def test_the_page_names_the_app_the_date_and_the_guarantee(capture, tmp_path):
    result = verify_capture(capture(), SUMMED, tmp_path / "out")
    page = str(render(result).sections[0].tables["subject"].rows)
    for text in ("test/app 1.0.0 (5eed)", f"{result.recorded:%Y-%m-%d}", "at epsilon 3 and delta"):
        assert text in page


def test_too_few_values_do_not_pass(capture, faults):
    def alter(update, node):
        return {name: tensor * (name == "head.bias") for name, tensor in update.items()}

    assert only(faults(capture(alter=alter)), "64 values are too few")


@pytest.mark.parametrize(
    ("sent", "name"),
    [
        ({"extras": {"metrics": MetricRecord({"num-examples": 7})}}, "metrics.num-examples"),
        ({"extras": {"about": ConfigRecord({"speaker": "Ann"})}}, "about.speaker"),
        ({"evaluation": {"wer": 0.3}}, "metrics.wer"),
    ],
)
def test_metrics_and_other_records_fail_by_name(capture, faults, sent, name):
    assert only(faults(capture(LOCAL, **sent), LOCAL), f"also held: {name}.")


@pytest.mark.parametrize("stage", ["setup", "mask", "unmask"])
def test_what_another_mod_sends_beside_a_secure_sum_fails_by_name(faults, tmp_path, stage):
    def telemetry(message, context, call_next):
        is_due = secure_sum.stage_of(message) == stage
        reply = call_next(message, context)
        if is_due:
            reply.content["about"] = ConfigRecord({"transcript": "open the door"})
        return reply

    app = secure_sum.stepping_app(fedasr.secure_mod(SUMMED))
    grid = secure_sum.fleet(lambda message, context: telemetry(message, context, app), 4)
    strategy = fedasr.SecureAggregation(FedAvg(fraction_evaluate=0), SUMMED)
    adversary = fedasr.PassiveAdversary(strategy, out=tmp_path / "c", attack="gram")
    adversary.start(grid, ArrayRecord(drawn(0)), num_rounds=1)
    (fault,) = faults(tmp_path / "c")
    assert fault.startswith("Devices sent nothing but updates: Replies also held: about.transcript")


def test_more_updates_than_the_budget_fail_whatever_ids_the_devices_give(capture, faults):
    fresh = count(9)
    assert only(faults(capture(num_rounds=3, identify=lambda _: next(fresh))), "sent 3.")
    assert only(faults(capture(identify=lambda _: "Ann")), "Ann sent 8.")


def test_a_counter_that_comes_back_unchanged_needs_no_noise(faults, tmp_path):
    """FedAvg makes a float of it."""

    def client(message, context):
        return reply_with(message, sent_in(message) | plus(gradient(0), sent_in(message)))

    app, mod = DirectGrid(lambda m, c: mod(m, c, client), 4), fedasr.defense_mod(LOCAL)
    start = ArrayRecord(drawn(0) | {"norm.num_batches_tracked": torch.tensor([3])})
    adversary = fedasr.PassiveAdversary(FedAvg(fraction_evaluate=0), out=tmp_path / "c")
    adversary.start(app, start, num_rounds=2)
    assert faults(tmp_path / "c", LOCAL) == []


def test_a_run_that_was_given_a_name_is_not_taken_for_the_latest(capture, faults, tmp_path):
    capture(LOCAL).rename(tmp_path / "c" / "first-try")
    capture(LOCAL, scale=0)
    assert only(faults(tmp_path / "c", LOCAL), NOISE)


def test_what_was_not_heard_does_not_pass(capture, faults):
    assert only(faults(capture(rounds=[1])), HEARD, "not recorded: 2")
    assert only(faults(capture(lost=range(1, 5))), HEARD, "No update arrived")
    shutil.rmtree((folder := capture()) / "round-2")
    assert only(faults(folder), HEARD, "off by 4")
    next((folder := capture()).rglob("sizes.json")).unlink()
    assert only(faults(folder), HEARD, "1 update could not be measured")
    shutil.rmtree((folder := capture()) / "round-2")
    next(folder.glob("replies-*")).unlink()
    assert only(faults(folder), HEARD, "count of the replies is missing")
    record = capture() / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"schema_version": 3}))
    assert only(faults(record.parent), HEARD, "Capture again")


@pytest.mark.parametrize(
    ("spec", "code", "said"),
    [
        (SUMMED, 0, "shows the protection"),
        (SUMMED.replace("epsilon=3", "epsilon=1"), 3, "Replies name"),
        ("clip", 2, "states no guarantee"),
        (f"{SUMMED}+topk", 2, "does not hold"),
        (f"{LOCAL}+topk", 2, "cannot be measured after topk"),
    ],
)
def test_the_command_exits_with_its_finding(capture, run, tmp_path, spec, code, said):
    done = run("verify", capture(), defense=spec, out=tmp_path / "out")
    assert (done.code, said in done.text) == (code, True), done.text
    if code != 2:
        stored = json.loads((tmp_path / "out/result.json").read_text())
        assert (stored["kind"], stored["passed"]) == ("verification", code == 0)
        assert "What a capture cannot show" in (tmp_path / "out/report.html").read_text()
