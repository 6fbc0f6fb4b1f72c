"""Certificates, and the sums that only their holders can join."""

import shutil
import stat
from datetime import timedelta

import numpy as np
import pytest
from cryptography import x509

import fedasr
from fedasr.defenses import enrollment
from fedasr.defenses.enrollment import DEVICE, Credentials, enroll
from fedasr.defenses.ledger import create_or_describe
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import Refusal
from fedasr.flower.secure_sum import Member, Terms
from tests.fedasr.test_secure_aggregation import Listening, devices, trained
from tests.secure_sum import record

SPEC = "secure-agg:cohort=3,enrolled=true+distributed-dp:epsilon=1e9,norm=0.1,updates=2"


@pytest.fixture
def grid(tmp_path):
    grid = devices(5, SPEC)
    enroll(tmp_path / "authority", [tmp_path / str(node) for node in grid.contexts], days=1)
    for node, context in grid.contexts.items():
        create_or_describe(tmp_path / str(node))
        context.node_config["fedasr-budget"] = str(tmp_path / str(node))
    return grid


def without_certificate(folder):
    for file in [*folder.glob("device.*"), folder / "authority.pem"]:
        file.unlink()


def from_another_authority(folder):
    without_certificate(folder)
    enroll(folder.with_name("other"), [folder], days=1)


def expired(folder):
    authority = Credentials.read(folder.with_name("authority"), "authority")
    authority.issue(-0.5).write(folder, DEVICE)


def copied(folder):
    shutil.copytree(folder.with_name("1"), folder, dirs_exist_ok=True)


def copied_and_renewed(folder):
    copied(folder)
    enroll(folder.with_name("authority"), [folder], days=2)


@pytest.mark.parametrize(
    "spoil", [without_certificate, from_another_authority, expired, copied, copied_and_renewed]
)
def test_a_device_without_a_valid_certificate_of_its_own_is_left_out(grid, spoil, tmp_path):
    spoil(tmp_path / "5")
    strategy = Listening()
    assert trained(grid, SPEC, strategy) == pytest.approx(0.0025, abs=2e-5)
    reason = strategy.replies[5].error.reason
    assert ("certificate" in reason or "enrolled" in reason, str(tmp_path) in reason) == (1, 0)


def test_an_expired_authority_vouches_for_nobody(monkeypatch):
    for days, is_accepted in ((1, True), (-0.5, False)):
        monkeypatch.setattr(enrollment, "_AUTHORITY_DAYS", days)
        device = Credentials.new_authority().issue(1)
        assert bool(device.signer(*device.sign(b"keys"), b"keys")) == is_accepted


def test_fake_devices_fill_no_sum_and_cost_the_real_one_nothing(grid, tmp_path):
    for node in "2345":
        from_another_authority(tmp_path / node)
    trained(grid, SPEC, strategy := Listening())
    assert "has 1 enrolled devices, and needs 3" in strategy.replies[1].error.reason
    assert "Nothing is spent" in create_or_describe(tmp_path / "1")


@pytest.mark.parametrize("other", [{"run": 2}, {"node": 9}, {"spec": "another"}, {"keys": True}])
def test_a_signature_holds_only_for_its_keys_run_node_and_spec(other):
    authority, terms = Credentials.new_authority(), Terms.of(parse_defenses(SPEC))
    papers = {node: authority.issue(1) for node in (1, 2, 3)}
    members = {node: Member(node=node, run=1, terms=terms) for node in papers}
    roster = {node: members[node].advertise(papers[node]) for node in papers}
    assert len(members[2].share(roster, papers[2])) == 3
    theirs = terms.model_copy(update={"spec": other.get("spec", terms.spec)})
    signer = Member(node=other.get("node", 3), run=other.get("run", 1), terms=theirs)
    roster[3] = signer.advertise(papers[3])
    if "keys" in other:
        roster[3].mask = members[3].advertise(None).mask
    with pytest.raises(Refusal, match="has 2 enrolled"):
        members[1].share(roster, papers[1])


def test_the_command_makes_ordinary_certificates_that_only_their_owner_can_read(run, tmp_path):
    done = run("enroll", tmp_path / "ca", tmp_path / "a", tmp_path / "b", days=30)
    assert (done.code, "certified 2 devices" in done.text) == (0, True)
    names = sorted(path.name for path in (tmp_path / "a").iterdir())
    assert names == ["authority.pem", "device.key", "device.pem"]
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*/*.key")} == {0o600}
    own, authority = (
        x509.load_pem_x509_certificate((tmp_path / file).read_bytes())
        for file in ("a/device.pem", "ca/authority.pem")
    )
    own.verify_directly_issued_by(authority)
    lasts = own.not_valid_after_utc - own.not_valid_before_utc - enrollment._CLOCK_SKEW
    assert lasts == timedelta(30)


def test_the_command_replaces_no_key_and_gives_no_device_the_authoritys(run, tmp_path):
    ca, device = tmp_path / "ca", tmp_path / "a"
    run("enroll", ca, device)
    keys = {file: file.read_bytes() for file in tmp_path.glob("*/*.key")}
    assert run("enroll", ca, device).code == 0
    for words, cause in [
        ((tmp_path / "new", device), "another authority"),
        ((device, tmp_path / "b"), "holds no authority's key"),
        ((ca, tmp_path), "which no device may have"),
        ((ca / "authority.key", device), "is a file"),
    ]:
        done = run("enroll", *words)
        assert (done.code, cause in done.text) == (2, True), done.text
    assert {file: file.read_bytes() for file in tmp_path.glob("*/*.key")} == keys


def test_only_enrollment_keeps_the_bound_against_fake_devices():
    def bound(summing):
        spec = f"{summing}+distributed-dp:epsilon=3.24,updates=20,cohort=409"
        return parse_defenses(spec).proof(fakes_devices=True).guarantee

    enrolled = bound("secure-agg:cohort=434,enrolled=true")
    assert enrolled.bound(0.5) == pytest.approx(0.65, abs=1e-3)
    assert "at most 25 enrolled devices in all collude with the server" in enrolled.assumes
    assert bound("secure-agg:cohort=434").bound(0.5) > 0.999


def test_a_server_that_drops_the_enrollment_from_its_spec_gets_nothing(grid):
    loose = SPEC.replace(",enrolled=true", "")
    secure = fedasr.SecureAggregation(strategy := Listening(), loose)
    assert not secure.start(grid, record(w=np.ones(2, "f")), 1).arrays
    assert "is not this device's" in strategy.replies[1].error.reason
