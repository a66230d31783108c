"""`mlxq.load`: from a path or a hub id to a model and its tokenizer."""

import os
from collections.abc import Callable
from typing import Literal

import mlx.core as mx
import mlx.nn as nn

from mlxq.arrays import FLOAT_TYPES, type_name
from mlxq.backends.base import Backend, Use
from mlxq.backends.selection import BACKENDS, select_backend
from mlxq.checkpoint.folder import Checkpoint, text_config
from mlxq.checkpoint.hub import locate
from mlxq.checkpoint.progress import Progress
from mlxq.checkpoint.tokenizer import tokenizer_of
from mlxq.errors import ArgumentError
from mlxq.formats.registry import read_contents
from mlxq.model.assembly import fill_model, make_layer
from mlxq.model.config import context_length
from mlxq.model.info import ModelInfo, set_info
from mlxq.model.memory import require_room
from mlxq.model.multimodal import open_for_loading
from mlxq.model.plan import Plan, checkpoint_dtype, make_plan
from mlxq.model.substitution import replace_call, substitute
from mlxq.model.towers import attach_towers
from mlxq.upstream import TokenizerWrapper

DtypeName = Literal["float16", "bfloat16", "float32"]
BackendName = Literal["auto", "metal", "cpu", "reference"]


def load(
    path_or_hub_id: str | os.PathLike[str],
    dtype: DtypeName | None = None,
    backend: BackendName = "auto",
    *,
    revision: str | None = None,
    progress: Progress | None = None,
) -> tuple[nn.Module, TokenizerWrapper]:
    """Load a model as it was published, with its weights kept packed.

    Args:
        path_or_hub_id: A model's folder, a file in it, a GGUF file, or a hub id such as
            "owner/name". "owner/name:Q4_K_M" chooses among several GGUF files.
        dtype: The activations' type. By default it is the checkpoint's own on Metal. On a CPU it
            is float32, rounded to 8 bits on the way into each integer product; a type that is
            named is never rounded further.
        backend: "auto" takes the fastest that works. One that is named runs or raises.
        revision: A branch, tag or commit of a hub model.
        progress: Called with `(stage, done, total)`. For "download" they are bytes, the total grows
            as files begin, and the calls come from other threads. For "load" they are tensors, and
            `done == total` comes once, last.

    Returns:
        The same pair as `mlx_lm.load`. It can be used from any thread.

    Raises:
        MlxqError: The files are missing, damaged or unsupported, the model does not fit in
            memory, or the named backend cannot run.
    """
    return load_part(path_or_hub_id, dtype, backend, revision, progress)


def load_part(
    path_or_hub_id: str | os.PathLike[str],
    dtype: DtypeName | None,
    backend: BackendName,
    revision: str | None,
    progress: Progress | None,
    narrow: Callable[[Checkpoint, Plan, Backend], None] = lambda *_: None,
) -> tuple[nn.Module, TokenizerWrapper]:
    """`narrow` may take weights out of the plan, before they are counted or read."""
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise ArgumentError(f"dtype is {dtype!r}. Use one of {', '.join(map(repr, FLOAT_TYPES))}.")
    if backend not in BACKENDS:
        raise ArgumentError(f"backend is {backend!r}. Use one of {', '.join(map(repr, BACKENDS))}.")
    checkpoint = open_for_loading(locate(path_or_hub_id, revision, progress))
    format_name, contents = read_contents(checkpoint)
    plan = make_plan(checkpoint, contents)
    config = plan.architecture.config
    tokenizer = tokenizer_of(checkpoint, config)

    wanted = FLOAT_TYPES[dtype] if dtype else None
    chosen = select_backend(backend, wanted, checkpoint_dtype(contents))
    narrow(checkpoint, plan, chosen)
    require_room(checkpoint.location, [*plan.values.values(), *plan.extra_heads.values()], chosen)
    report, steps = progress or (lambda *_: None), len(plan.values) + 1
    report("load", 0, steps)
    model = _carry_out(plan, chosen, lambda: report("load", steps - 1 - len(plan.values), steps))
    if plan.towers:
        attach_towers(model, plan.towers, chosen)
    info = ModelInfo(
        name=os.fspath(path_or_hub_id),
        format=format_name,
        backend=chosen.name,
        dtype=type_name(chosen.dtype),
        context_length=context_length(config),
        vocabulary_size=text_config(config).get("vocab_size"),
        tokenizer=tokenizer,
    )
    set_info(model, info)
    report("load", steps, steps)
    return model, tokenizer


def _carry_out(plan: Plan, backend: Backend, on_step: Callable[[], object]) -> nn.Module:
    model = plan.model
    fill_model(model, plan.values, backend, on_step)
    for path, head in plan.extra_heads.items():
        embedding = dict(model.named_modules())[path]
        embedding.head = make_layer(head, Use.LINEAR, embedding.input_dims, backend)
    substitute(model, backend.substitutes())
    for layer in getattr(model, "layers", ()):
        if isinstance(layer, nn.Module) and (call := backend.faster_layer(type(layer).__call__)):
            replace_call(layer, call)
    model.eval()
    # Private arrays too: one that is still lazy fails on any other thread.
    mx.eval(model.state)
    mx.clear_cache()
    return model
