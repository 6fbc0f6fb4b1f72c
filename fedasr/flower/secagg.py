"""Flower's legacy SecAgg+ under `distributed-dp`: settings that fit, and a device's checks."""

import importlib
import math
import tempfile
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.common.secure_aggregation import secaggplus_constants as constants
from flwr.common.secure_aggregation.secaggplus_constants import Key, Stage
from flwr.server.workflow import SecAggPlusWorkflow

from fedasr.defenses.after_training import LEVELS, DistributedDp, LocalDp
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import AuditError, InputError, Refusal
from fedasr.flower.budget import is_supernode
from fedasr.flower.secure_sum import SMALLEST, neighborhoods
from fedasr.models.weights import Sends
from fedasr.storage.digests import digest

_MODULUS = 2**32
_CHECKED, _SURVIVES = "fedasr_checked", "fedasr-survives"


def secagg_settings(
    spec: str, *, per_round: int | None = None, dropouts: float = 0.0
) -> dict[str, Any]:
    """Returns the arguments of Flower's `SecAggPlusWorkflow`, for clients that send differences.

    Args:
        spec: The clients' defense, with `distributed-dp` in it.
        per_round: How many clients each round starts with. Default: the spec's `cohort`.
        dropouts: The share of them that may be lost. The more room the `cohort` leaves beyond
            that, the smaller the neighborhoods, and the quicker the round.
    """
    privacy = parse_defenses(spec).privacy
    if not isinstance(privacy, DistributedDp):
        raise InputError(f"{spec!r} has no distributed-dp to take the settings from.")
    clients = per_round or privacy.cohort
    if not 0 <= dropouts < 1 or clients * (1 - dropouts) < max(privacy.cohort, 2) - 1e-9:
        raise InputError(
            f"A sum needs {max(privacy.cohort, 2)} clients, and {clients} a round with a share of "
            f"{dropouts:g} lost are too few."
        )
    # A device insists on a majority.
    lost = min(math.floor(clients * dropouts + 1e-9), (clients - 1) // 2)
    shares, threshold = next(
        (size, threshold)
        for size, threshold in neighborhoods(clients, lost)
        if clients * threshold >= privacy.cohort * size
    )
    return {
        # As a float it is a share of all, and 1.0 is the only way to say two.
        "num_shares": 1.0 if shares == clients else shares,
        "reconstruction_threshold": threshold / shares,
        "max_weight": 1.0,
        "clipping_range": privacy.reach,
        "quantization_range": LEVELS,
        "modulus_range": max(_MODULUS, LEVELS << clients.bit_length()),
    }


class SurvivingWorkflow(SecAggPlusWorkflow):
    """This is Flower's workflow, but it forgets devices that were lost before sharing their keys.

    Flower's own asks for those keys at the end, and so gives up the round.
    """

    def collect_masked_vectors_stage(self, grid: Any, context: Any, state: Any) -> bool:
        state.sampled_node_ids = set(state.active_node_ids)
        for node in state.active_node_ids:
            state.nid_to_neighbours[node] &= state.active_node_ids
            state.nid_to_fitins[node][_SURVIVES] = ConfigRecord({"survives": True})
        return super().collect_masked_vectors_stage(grid, context, state)


class RoundCheck:
    """A device's check that the round which the server has set up will add up the noise.

    `secaggplus_mod` answers the request for shares without calling the mods behind it. So making
    this object adds a check to that answer, in this process, which every honest server passes.
    """

    def __init__(self) -> None:
        flower: Any = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
        if hasattr(flower, _CHECKED):
            return
        setup, unmask = flower._setup, flower._unmask

        def marked_setup(state: Any, configs: Any) -> Any:
            setattr(state, _CHECKED, True)
            return setup(state, configs)

        def checked_unmask(state: Any, configs: Any) -> Any:
            asked = [*configs[Key.ACTIVE_NODE_ID_LIST], *configs[Key.DEAD_NODE_ID_LIST]]
            if len(set(asked)) < len(asked):
                raise AuditError("fedasr withheld the shares: the server named a device twice")
            _answer_once(state.pk1, Stage.UNMASK)
            return unmask(state, configs)

        flower._setup, flower._unmask = marked_setup, checked_unmask
        setattr(flower, _CHECKED, True)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker that is sent the app adds the check too."""
        return RoundCheck, ()

    def __call__(self, privacy: LocalDp, sends: Sends, message: Message, context: Context) -> None:
        protocol: Any = message.content.config_records.get(constants.RECORD_KEY_CONFIGS)
        terms: Any = context.state.config_records.get(constants.RECORD_KEY_STATE, {})
        # `secaggplus_mod` lets `train.NAME` through in the clear, whatever its records say.
        is_masked = message.metadata.message_type == MessageType.TRAIN and protocol is not None
        if not is_masked or terms.get("current_stage") != Stage.SHARE_KEYS:
            raise Refusal(
                "distributed-dp is private only in a secure sum, and this message is part of none. "
                "Use fedasr.secure_mod and fedasr.SecureAggregation, or local-dp"
            )
        if not terms.get(_CHECKED):
            raise Refusal("the mod was made after the round began. Make it with the app")
        _check_size(privacy.guarantee.cohort, terms, protocol[Key.SOURCE_LIST])
        is_whole = len(protocol[Key.SOURCE_LIST]) + 1 == terms["share_num"]
        if not (is_whole or _SURVIVES in message.content):
            raise Refusal(
                "a neighbor was lost early, so Flower's workflow will give up this round. Use "
                "fedasr.flower.secagg.SurvivingWorkflow"
            )
        # A server that could pick the scale would magnify one device above the others' noise.
        scale = [terms[key] for key in ("clipping_range", "target_range", "max_weight")]
        modulus = terms["mod_range"]
        is_sound = scale == [privacy.reach, LEVELS, 1] and modulus >= _MODULUS
        if not (is_sound and modulus.bit_count() == 1 and sends == "differences"):
            raise Refusal(
                "SecAgg+ would round or cut its share of the noise away. Send differences, and set "
                "the workflow with fedasr.secagg_settings"
            )
        privacy.check_levels()
        _answer_once(terms["pk1"], Stage.COLLECT_MASKED_VECTORS)


def _answer_once(public_key: bytes, stage: str) -> None:
    """A SuperNode may handle two messages at once, each with a copy of the round's keys."""
    if is_supernode():
        marker = Path(tempfile.gettempdir(), f"fedasr-{digest(public_key.hex(), stage)}")
        try:
            marker.touch(0o600, exist_ok=False)
        except FileExistsError:
            raise Refusal(f"the stage {stage} has been answered before") from None


def _check_size(cohort: int, terms: Any, neighbors: list[int]) -> None:
    clients, shares, threshold = terms["sample_num"], terms["share_num"], terms["threshold"]
    if clients < cohort:
        raise Refusal(f"the round has {clients} clients, and the noise needs {cohort}")
    # If each neighborhood keeps the threshold, so does the same share of the round.
    is_enough = threshold >= cohort or (
        shares >= SMALLEST and clients * threshold >= cohort * shares
    )
    if not (is_enough and 2 * threshold > shares):
        raise Refusal(
            f"{threshold} of {shares} shares would open a sum of fewer than {cohort} clients, or "
            "are no majority. Set the workflow with fedasr.secagg_settings"
        )
    if not threshold <= len(set(neighbors)) + 1 == len(neighbors) + 1:
        raise Refusal(f"the device has fewer than {threshold - 1} different neighbors")
