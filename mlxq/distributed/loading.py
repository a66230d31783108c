"""Loading one rank's share of a model. Every rank does this at the same time."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.backends import device
from mlxq.backends.base import Backend
from mlxq.checkpoint.folder import Checkpoint
from mlxq.checkpoint.progress import Progress
from mlxq.distributed import agreement
from mlxq.distributed.link import Link
from mlxq.distributed.seams import Seams, find_seams
from mlxq.distributed.shares import divide
from mlxq.errors import UnsupportedError
from mlxq.model.loading import BackendName, DtypeName, load_part
from mlxq.model.memory import require_room, value_bytes
from mlxq.model.plan import Plan
from mlxq.upstream import TokenizerWrapper


@dataclass(frozen=True)
class Share:
    model: nn.Module  # with the weights of this rank alone
    tokenizer: TokenizerWrapper
    seams: Seams
    layers: list[range]  # for each rank
    weight_bytes: list[int]  # for each rank, as loaded


def load_share(
    link: Link,
    path_or_hub_id: str,
    dtype: DtypeName | None,
    backend: BackendName,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Share:
    """Rank 0 also takes whatever is not in a layer, so a tied embedding is held once."""
    # This exchange comes first in every version.
    agreement.require_same(exchange(link, agreement.versions()))
    chooser = _Chooser(link)
    model, tokenizer = load_part(path_or_hub_id, dtype, backend, revision, progress, chooser)
    held = sum(array.nbytes for array in dict(tree_flatten(model.parameters())).values())
    return Share(model, tokenizer, chooser.seams, chooser.layers, exchange(link, held))


def exchange(link: Link, value: object) -> list[Any]:
    return [json.loads(message) for message in link.exchange(json.dumps(value).encode())]


class _Chooser:
    seams: Seams
    layers: list[range]

    def __init__(self, link: Link) -> None:
        self._link = link

    def __call__(self, checkpoint: Checkpoint, plan: Plan, backend: Backend) -> None:
        link = self._link
        identity = agreement.identity(checkpoint, plan.architecture.config, backend)
        agreement.require_same(exchange(link, identity))
        self.seams = _seams_for(plan, link.size)
        homes = _layer_of_each(plan.model, plan.values)
        sizes = [0] * len(plan.model.layers)
        sizes[0] = sum(value_bytes(head, backend) for head in plan.extra_heads.values())
        for name, value in plan.values.items():
            sizes[homes[name]] += value_bytes(value, backend)
        # Backends differ in what they hold, so all go by rank 0's sizes.
        sizes = exchange(link, sizes)[0]
        self.layers = divide(
            sizes, self.seams.cuts, exchange(link, device.memory_for(backend.name))
        )

        modules = dict(plan.model.named_modules())
        for name in [name for name, layer in homes.items() if layer not in self.layers[link.rank]]:
            del plan.values[name]
            _remove_parameter(modules, name)
        plan.towers = None
        if link.rank:
            plan.extra_heads = {}
        values = [*plan.values.values(), *plan.extra_heads.values()]
        require_room(f"Rank {link.rank}'s share of {checkpoint.location}", values, backend)


def _seams_for(plan: Plan, ranks: int) -> Seams:
    seams, architecture = find_seams(plan.model), plan.architecture
    subject = f"{architecture.config_path} describes a {architecture.model_type} model"
    if seams is None:
        raise UnsupportedError(
            f"{subject}, which cannot be split: it does more with its layers than to run each in "
            "turn. Run it on one machine."
        )
    if (most := len(seams.cuts) + 1) < ranks:
        count = len(plan.model.layers)
        cause = "it has no more layers" if most == count else "its layers share state"
        remedy = f"Use at most {most}." if most > 1 else "Run it on one machine."
        raise UnsupportedError(
            f"{subject} that cannot be split across {ranks} ranks, because {cause}. {remedy}"
        )
    return seams


def _layer_of_each(model: nn.Module, names: Iterable[str]) -> dict[str, int]:
    """What is in no layer goes with layer 0."""
    places = {id(layer): index for index, layer in enumerate(model.layers)}
    layers = {path: places[id(m)] for path, m in model.named_modules() if id(m) in places}

    def layer_of(path: str) -> int:
        while path and path not in layers:
            path = path.rpartition(".")[0]
        return layers.get(path, 0)

    return {name: layer_of(name) for name in names}


def _remove_parameter(modules: dict[str, nn.Module], name: str) -> None:
    """Its random start must be neither computed nor used. It may be in a list of its module's."""
    path, _, key = name.rpartition(".")
    while path not in modules:
        path, _, key = path.rpartition(".")
    modules[path].pop(key, None)
