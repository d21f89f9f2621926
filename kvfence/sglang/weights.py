"""What computed a page. SGLang's keys cover only tokens, an adapter's name and the cache salt."""

import functools
import hashlib
import logging
import os
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import sglang
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, get_lora, get_memory, get_model, get_parallel, get_serving, get_spec
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.common import find_local_repo_dir

from kvcache import InvalidArgument, Unavailable
from kvfence.weights import fingerprint

log = logging.getLogger("kvfence")

# Whole groups of server arguments count, less those known to leave KV alone, so that a new one can only cost hits.
_ARGUMENTS = re.compile(
    r"""(model|spec|mm|lora|exec\.(features|kernel|mamba|dllm|deterministic))\..*
    | .*\.(kt_weight_path|c128_page_size|cp_strategy|cp_kv_layout|enable_dsa_cache_layer_split)""",
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""_.* | .*_port | download_dir | (remote_instance_)?weight_loader_.* | weight_cache_.* | modelexpress_config
    | .*watermark.* | sampling_.* | grammar_backend | enable_return_.* | allow(ed)?_.*media.* | media_url_.*
    | .*_worker_num | lora_paths | max_.*_loras | speculative_(num_.*|accept_.*|eagle_topk) | spec_trace_dir""",
    re.VERBOSE,
)
_VARIABLES = re.compile("SGLANG_(?!DISAGG).*(KV|LAYOUT|DTYPE|FORMAT|FP[48]|QUANT|ROPE|INDEX|PARTITION).*")
_NO_VERSION = "default"
_PROCESS = secrets.token_hex(16)


class Updates:
    """SGLang tells a back end nothing of a weight update, so its updater and its cache's reset are wrapped.

    The old KV can be written until the reset, which may come much later, so that changes the state too.
    """

    def __init__(self) -> None:
        late = get_memory().hicache_storage_backend != "dynamic"  # a run-time attach sets it only afterwards
        if late:
            log.warning("kvfence was attached to a running server, whose weights may have changed: it shares no pages")
        self.state = int(late), False  # how many have begun, and whether a reset has followed
        _after(SchedulerWeightUpdaterManager, "_select_runners", self._begin)  # each kind calls it before any change
        _after(HiCacheController, "reset", self._reset)  # which ends every write

    def _begin(self) -> None:
        self.state = self.state[0] + 1, False

    def _reset(self) -> None:
        self.state = self.state[0], True


process_updates = functools.cache(Updates)


class Weights:
    def __init__(self) -> None:
        self._updates = process_updates()
        arguments = {
            name: get_context().config_leaf(name)
            for name, group in namespace_of(ServerArgs).items()
            if _ARGUMENTS.fullmatch(f"{group}.{name}") and not _HARMLESS.fullmatch(name)
        }
        variables = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
        files = _files() if get_serving().weight_version == _NO_VERSION else None
        self._digest = _digest([sglang.__version__, arguments, variables, files])

    def page_names(self, keys: Sequence[str]) -> list[bytes]:
        """Updated weights may be in no file, and two runs may number them alike, so no other server shares them."""
        now: list[object] = [self._digest, get_serving().weight_version]
        if (state := self._updates.state)[0]:
            now += [os.environ.get("SGLANG_RUN_ID", _PROCESS), get_parallel().dp_rank, state]
        prefix = _last_digest(tuple(now))
        return [prefix + key.encode() for key in keys]


def _files() -> list[object]:
    model, spec = get_model(), get_spec()
    sources = [
        (model.model_path, model.revision),
        (spec.speculative_draft_model_path, spec.speculative_draft_model_revision),
        (spec.uno_lora_path, None),
        *((adapter.lora_path, None) for adapter in get_lora().lora_paths or ()),  # those loaded later get random ids
    ]
    try:
        if str(model.load_format).startswith("remote"):
            raise Unavailable("they come from another server")
        scales = [Path(path).read_bytes() for path in [model.quantization_param_path] if path]
        return [*(_contents(name, revision) for name, revision in sources if name), *scales]
    except (Unavailable, OSError) as error:
        raise InvalidArgument(
            f"kvfence cannot name the weights by their files ({error}): set --weight-version, and change it with them"
        ) from None


def _contents(name: str, revision: str | None) -> object:
    if (path := Path(name)).exists():
        return fingerprint(path), [_digest(file.read_bytes()) for file in sorted(path.glob("*.json"))]
    if (snapshot := find_local_repo_dir(name, revision)) is None:
        raise Unavailable(f"{name} is neither a local path nor in Hugging Face's cache")
    return Path(snapshot).name  # its commit


def _digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(value, enc_hook=repr, order="deterministic")).digest()


_last_digest = functools.lru_cache(1)(_digest)


def _after(owner: type, name: str, then: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        then()
        return result

    setattr(owner, name, watched)
