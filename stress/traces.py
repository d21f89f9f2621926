"""Reads Mooncake and coding-agent traces. Time and memory are linear in the size of the files."""

import re
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
from msgspec import DecodeError, Meta, Raw, Struct, field, json

from kvcache import InvalidArgument
from stress.workload import Request, Workload

MAX_FILE_BYTES = 2**30
MAX_PROMPT_TOKENS = 2 * 2**20
MAX_OUTPUT_TOKENS = 256 * 2**10
MAX_BLOCK_SIZE = 64 * 2**10
MAX_SUBAGENT_DEPTH = 16
MOONCAKE_BLOCK_SIZE = 512

_T = TypeVar("_T")
_Time = Annotated[float, Meta(ge=-1e30, le=1e30)]  # the bounds keep out NaN, which has no order
_PromptLength = Annotated[int, Meta(ge=1, le=MAX_PROMPT_TOKENS)]
_OutputLength = Annotated[int, Meta(ge=0, le=MAX_OUTPUT_TOKENS)]


class TraceError(InvalidArgument):
    """The message is `FILE:LINE: cause`, or `PATH: cause` where no one line is at fault."""


class _MooncakeRequest(Struct):
    timestamp: _Time
    input_length: _PromptLength
    output_length: _OutputLength
    hash_ids: list[int]


class _Conversation(Struct):
    block_size: Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)]
    requests: list[Raw]
    hash_id_scope: str | None = None


class _Entry(Struct):
    type: str | None = None


class _Subagent(Struct):
    requests: list[Raw]


class _Turn(Struct):
    t: _Time
    input_length: _PromptLength = field(name="in")
    output_length: _OutputLength = field(name="out")
    hash_ids: list[int]


def read_trace(path: Path, limit: int | None = None) -> Workload:
    """Read a trace file, or a folder's *.json and *.jsonl files one after another.

    `limit` keeps every conversation's first turn, then every second turn, and so on, until it has that
    many requests. The whole trace is checked either way.
    """
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, got {limit}")
    ids = _Ids()
    try:
        conversations = [turns for file in _list_files(path) for turns in _File(file, ids).conversations()]
    except OSError as error:
        raise TraceError(f"{error.filename or path}: {error.strerror}") from None
    if limit is not None:
        conversations = _earliest_turns(conversations, limit)
    lengths = [r.num_prompt_tokens + r.num_output_tokens for turns in conversations for r in turns]
    return Workload(path.resolve().name, len(lengths), max(lengths), conversations)


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    named = (p for p in path.iterdir() if p.suffix.lower() in (".json", ".jsonl"))
    files = sorted(p for p in named if not p.name.startswith(".") and not p.is_dir())
    if not files:
        raise TraceError(f"{path}: the folder has no *.json or *.jsonl files")
    return files


def _earliest_turns(conversations: list[list[Request]], limit: int) -> list[list[Request]]:
    kept = [turns[:1] for turns in conversations[:limit]]
    later = sorted((turn, i) for i in range(len(kept)) for turn in range(1, len(conversations[i])))
    for turn, i in later[: limit - len(kept)]:
        kept[i].append(conversations[i][turn])
    return kept


class _Ids:
    """Dense block ids. A scope maps a trace's own ids to them, and no two scopes share one."""

    def __init__(self) -> None:
        self.fresh = count().__next__
        # One id cannot name the same tokens at two block sizes.
        self.global_by_block_size: dict[int, dict[int, int]] = defaultdict(self.new_scope)

    def new_scope(self) -> dict[int, int]:
        return defaultdict(self.fresh)


class _File:
    def __init__(self, path: Path, ids: _Ids) -> None:
        self._path = path
        self._ids = ids
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe, whose size shows only by reading it
            data = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else b""
        if max(size, len(data)) > MAX_FILE_BYTES:
            raise TraceError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        try:
            self._data = data.decode("utf-8-sig").encode()  # msgspec's offsets count bytes
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise TraceError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None

    def conversations(self) -> list[list[Request]]:
        found: list[list[Request]] = []
        mooncake: list[tuple[float, Request]] = []
        mooncake_scope = self._ids.new_scope()
        for raw in self._records():
            keys = self._decode(raw, dict[str, Raw])
            if "hash_ids" not in keys and ("requests" in keys or "block_size" in keys):
                head = self._decode(raw, _Conversation)
                shared = head.hash_id_scope == "global"
                scope = self._ids.global_by_block_size[head.block_size] if shared else self._ids.new_scope()
                found += self._agent(head.requests, head.block_size, scope, depth=0)
            else:
                row = self._decode(raw, _MooncakeRequest)
                num_ids = -(-row.input_length // MOONCAKE_BLOCK_SIZE)
                request = self._request(raw, row, num_ids, MOONCAKE_BLOCK_SIZE, mooncake_scope)
                mooncake.append((row.timestamp, request))
        found += ([request] for request in _in_time_order(mooncake))
        if not found:
            raise TraceError(f"{self._path}: the file has no requests")
        return found

    def _agent(self, entries: list[Raw], block_size: int, scope: dict[int, int], depth: int) -> list[list[Request]]:
        turns: list[tuple[float, Request]] = []
        nested: list[list[Request]] = []
        for raw in entries:
            if self._decode(raw, _Entry).type != "subagent":
                row = self._decode(raw, _Turn)
                request = self._request(raw, row, row.input_length // block_size, block_size, scope)
                turns.append((row.t, request))
            elif depth < MAX_SUBAGENT_DEPTH:
                nested += self._agent(self._decode(raw, _Subagent).requests, block_size, scope, depth + 1)
            else:
                raise self._error(raw, f"subagents nest deeper than the limit of {MAX_SUBAGENT_DEPTH}")
        return [_in_time_order(turns), *nested] if turns else nested

    def _request(
        self, raw: Raw, row: _MooncakeRequest | _Turn, num_ids: int, block_size: int, scope: dict[int, int]
    ) -> Request:
        if len(row.hash_ids) != num_ids:
            need = f"{row.input_length} tokens in blocks of {block_size} need {num_ids} hash_ids"
            raise self._error(raw, f"{need}, found {len(row.hash_ids)}")
        blocks = [scope[hash_id] for hash_id in row.hash_ids]
        if num_ids * block_size < row.input_length:
            blocks.append(self._ids.fresh())
        return Request(np.array(blocks, dtype=np.int64), block_size, row.input_length, row.output_length)

    def _records(self) -> list[Raw]:
        """The file's top-level JSON values, however they are laid out in lines."""
        try:
            return json.Decoder(Raw).decode_lines(self._data)
        except (DecodeError, RecursionError) as error:
            # The parser runs past a line that was cut short and blames a later one, so where each line
            # is a record, try them singly.
            if b'"requests"' not in self._data and not re.match(rb"\s*[{\[]\s*\n", self._data):
                for line in re.finditer(rb"\S.*", self._data):
                    try:
                        json.decode(line[0], type=Raw)
                    except (DecodeError, RecursionError) as line_error:
                        raise self._bad_json(line_error, line.start(), line.end()) from None
            raise self._bad_json(error, 0, len(self._data)) from None

    def _decode(self, raw: Raw, kind: type[_T]) -> _T:
        try:
            return json.decode(raw, type=kind, strict=False)  # not strict, so that 6758.0 is an integer
        except (DecodeError, RecursionError) as error:
            raise self._error(raw, str(error)) from None

    def _bad_json(self, error: Exception, start: int, end: int) -> TraceError:
        if isinstance(error, RecursionError):
            return self._error(end - len(self._data[start:end].lstrip()), "JSON is nested too deeply")
        if found := re.fullmatch(r"(.*) \(byte (\d+)\)", str(error)):
            return self._error(start + int(found[2]), found[1])
        return self._error(start + len(self._data[start:end].rstrip()), "JSON is malformed: it ends too soon")

    def _error(self, where: Raw | int, cause: str) -> TraceError:
        # A decoded Raw is a view of the file's bytes. Its address is exact, where a search for a short
        # value such as `null` could stop at an earlier copy.
        offset = where if isinstance(where, int) else _address(where) - _address(self._data)
        line = self._data.count(b"\n", 0, offset) + 1
        return TraceError(f"{self._path}:{line}: {cause}")


def _address(buffer: Raw | bytes) -> int:
    return np.frombuffer(buffer, dtype=np.uint8).ctypes.data


def _in_time_order(timed: list[tuple[float, Request]]) -> list[Request]:
    return [request for _, request in sorted(timed, key=lambda pair: pair[0])]
