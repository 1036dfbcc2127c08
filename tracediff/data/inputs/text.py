"""Turn text into a language model's inputs: lines, prompts in a chat template, and a table's sentence pairs."""

import csv
import io
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, first_few, import_extra, pluralize, warn
from tracediff.base.schema import load_json
from tracediff.base.wrong_files import refuse_lfs_pointer
from tracediff.graph.model import InputSpec

TEXT_SUFFIXES = {".txt", ".text", ".md", ""}

# What an input holds, by the end of its name. The first that matches counts.
_ROLES = {
    "unknown": r"decoder_input_ids",
    "flag": r"use_cache(_branch)?|beam_idx",
    "mask": r"(^|attention_?|attn_|input_)masks?",
    "types": r"(type|segment)s?_?ids",
    "positions": r"position(s|_?ids)?",
    "cache": r"(past|cache).*",
    "ids": r"(input|word|token)_?ids|^(ids|tokens)",
}
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_MODEL_CONFIGS = ("genai_config.json", "generation_config.json", "config.json")
_NO_LIMIT = 1_000_000  # transformers writes 1e30 for it

TABLE_SUFFIXES = {".csv", ".tsv"}

_TEXT_TITLE = re.compile(
    r"(first|second)?[ _]?(sent(ence)?|text|question|query|passage|context|answer|doc(ument)?|premise|hypothesis)"
    r"[ _]?[12ab]?",
    re.IGNORECASE,
)
_OTHER_TITLE = re.compile(r"(.*[ _])?(labels?|class|score|q?id\d?|idx|index)", re.IGNORECASE)
_FIRST_TITLE = re.compile(r"first.*|.*(1|[ _]a)|question|query|premise", re.IGNORECASE)
_FOR_SINGLE = "Single sentences? Save it as .txt, with a sample on each line."

Rows = dict[int, list[str]]  # by the line on which each starts


class Tokenizer:
    """A tokenizer.json, with the padding token and the length limit that the files beside it state."""

    def __init__(self, path: Path) -> None:
        self.path = path / "tokenizer.json" if path.is_dir() else path
        self.config_path = self.path.with_name("tokenizer_config.json")
        self.library, padding, truncation = _load_tokenizer(self.path)
        self.config = config = _load_config(self.config_path)
        self._model_configs = [_load_config(self.path.with_name(name)) for name in _MODEL_CONFIGS]
        limits = (truncation.get("max_length"), config.get("model_max_length"))
        self.limit = next(
            (limit for limit in limits if isinstance(limit, int) and 0 < limit < _NO_LIMIT), None
        )
        tokens = [token for token in (config.get("pad_token"), *_PAD_TOKENS) if isinstance(token, str)]
        pad_ids = (padding.get("pad_id"), *map(self.library.token_to_id, tokens), 0)
        self._pad_id = next(number for number in pad_ids if number is not None)
        self._pads_left = str(padding.get("direction", config.get("padding_side"))).lower() == "left"

    def find_settings(self, *names: str) -> list[Any]:
        """List what the model's own files, if they lie beside the tokenizer, state under these names."""
        sections = list(self._model_configs)
        for inner in ("model", "decoder"):  # onnxruntime-genai's
            sections += [own[inner] for own in sections if isinstance(own.get(inner), dict)]
        return [own[name] for own in sections for name in names if own.get(name) is not None]

    def encode(self, texts: Sequence[str], length: int | None) -> dict[str, Array]:
        """Tokenize a text or a pair into its ids, mask and types. With a `length`, pad or cut them to that."""
        encoding, limit = self._encode(texts), length or self.limit
        if limit and len(encoding) > limit:
            whose = "the model's length" if length else "the tokenizer's limit"
            warn("truncated-text", f"Longer lines of text were cut to {limit} tokens, which is {whose}.")
            encoding = self._encode(texts, limit)
        spare = max((length or 0) - len(encoding), 0)
        rows = {"ids": encoding.ids, "mask": encoding.attention_mask, "types": encoding.type_ids}
        return {
            role: np.pad(
                np.array(row[:limit], np.int64),
                (spare, 0) if self._pads_left else (0, spare),
                constant_values=self._pad_id if role == "ids" else 0,
            )
            for role, row in rows.items()
        }

    def _encode(self, texts: Sequence[str], limit: int | None = None) -> Any:
        """Cut at any `limit` as the library does, which keeps the closing special tokens."""
        import tokenizers

        if hasattr(tokenizers, "Truncation"):  # from version 1
            given = texts if len(texts) > 1 else texts[0]
            return self.library.encode(given, truncation=tokenizers.Truncation(limit) if limit else None)
        if limit:
            self.library.enable_truncation(limit)
        encoding = self.library.encode(*texts)
        if limit:
            self.library.no_truncation()
        return encoding


@dataclass(frozen=True)
class Line:
    """One sample of text."""

    text: str
    path: Path
    number: int
    tokenizer: Tokenizer
    second: str | None = None  # of a pair
    length: int | None = None  # in tokens, where a model has fixed it
    tokens: tuple[int, ...] = ()  # in generation, they stand in for the text
    cached: int = 0  # so many of those are in a cache, which the caller feeds

    def fix_length(self, specs: Sequence[InputSpec]) -> "Line":
        """Take on the model's fixed length, if it has one. Any other model is then fed the same padding."""
        lengths = [
            spec.shape[-1] for spec, role in assign_roles(specs).items() if role == "ids" and spec.shape
        ]
        return replace(self, length=lengths[0]) if any(lengths) and not self.length else self

    def load(self, specs: Sequence[InputSpec]) -> Tensors:
        """Fill each input, with an empty cache and positions from 0."""
        roles, where = assign_roles(specs), f"line {self.number} of {self.path}"
        unknown = [spec for spec, role in roles.items() if role == "unknown"]
        if unknown or "ids" not in roles.values():
            raise TracediffError(
                f"Cannot fill {first_few(unknown or specs)} from text. The tokens go to an input such as input_ids. "
                "Give any other input a file, with -i NAME=PATH."
            )
        try:
            texts = (self.text, self.second) if self.second else (self.text,)
            ids = np.array(self.tokens, np.int64)
            rows = {"ids": ids, "mask": np.ones_like(ids), "types": np.zeros_like(ids)}
            rows = rows if self.tokens else self.tokenizer.encode(texts, self.fix_length(specs).length)
        except Exception as error:  # the library has no class of its own
            raise TracediffError(f"Cannot tokenize {where}: {error}. Check --tokenizer.") from error
        mask = rows["mask"]
        if not mask.any():
            raise TracediffError(f"The tokenizer finds no token in {where}. Remove that line.")
        caches = {
            spec.name: _make_cache(spec, self.tokenizer) for spec, role in roles.items() if role == "cache"
        }
        past = min((cache.shape[-2] for cache in caches.values() if cache.ndim > 2), default=0)
        rows["positions"] = (np.arange(len(mask)) - mask.argmax()).clip(0)
        rows = {role: row[self.cached :] for role, row in rows.items()} | {
            "flag": np.array(int(self.cached > 0))
        }
        return caches | {
            spec.name: _fill(spec, _widen_mask(mask, spec, past) if role == "mask" else rows[role])
            for spec, role in roles.items()
            if role != "cache"
        }


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds NUL characters")
    except ValueError as error:
        raise TracediffError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    return text


def read_lines(path: Path, tokenizer: Tokenizer) -> list[Line]:
    """Read each line that is not blank as a sample."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    lines = [Line(line.rstrip(), path, number, tokenizer) for number, line in numbered if line.strip()]
    if lines and all("\t" in line.text.strip() for line in lines):
        warn(
            "text-columns",
            f"Each line of {path.name} was read as one text, tabs and all. For pairs, name it .tsv.",
        )
    if not lines:
        raise TracediffError(f"{path} holds no text. Give a file with a sample on each line.")
    return lines


def _load_tokenizer(path: Path) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Load a tokenizer that neither pads nor cuts, and the padding and truncation that its file states."""
    tokenizers = import_extra("tokenizers", "--tokenizer needs the tokenizers package", "text", "tokenizers")
    advice = "Give the model's tokenizer.json, which AutoTokenizer's save_pretrained() writes. Nothing is downloaded."
    if not path.is_file():
        raise TracediffError(f"The tokenizer {path} does not exist. {advice}")
    refuse_lfs_pointer(path)
    try:
        stated = json.loads(path.read_text(encoding="utf-8-sig"))
        loaded = tokenizers.Tokenizer.from_str(json.dumps(stated | {"padding": None, "truncation": None}))
        # Version 1 encodes only once compiled. transformers still brings 0.x.
        compiled = loaded.compile() if hasattr(loaded, "compile") else loaded
        return compiled, dict(stated.get("padding") or {}), dict(stated.get("truncation") or {})
    except Exception as error:  # the library has no class of its own
        raise TracediffError(f"{path} is not a tokenizer ({str(error)[:200]}). {advice}") from error


def _load_config(path: Path) -> dict[str, Any]:
    try:
        return dict(load_json(path)) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise TracediffError(f"{path} is not a whole JSON object ({error}). Copy it again.") from error


def assign_roles(specs: Sequence[InputSpec]) -> dict[InputSpec, str]:
    """Go by the inputs' names. If none is named for the tokens, a sole unknown input of integers takes them."""
    roles = {spec: _find_role(spec) for spec in specs}
    others = [spec for spec in specs if roles[spec] == "unknown" and spec.dtype and spec.dtype.kind in "iu"]
    if "ids" not in roles.values() and len(others) == 1 and len(others[0].shape or ()) <= 2:
        roles[others[0]] = "ids"
    return roles


def _find_role(spec: InputSpec) -> str:
    name = re.sub(r"[:._]\d+$", "", spec.name.lower())  # TensorFlow's and torch's suffixes
    role = next((role for role, pattern in _ROLES.items() if re.search(f"({pattern})$", name)), "unknown")
    can_fill = spec.shape is not None if role == "cache" else len(spec.shape or ()) <= 2
    return role if can_fill and spec.dtype is not None else "unknown"


def _make_cache(spec: InputSpec, tokenizer: Tokenizer) -> Array:
    """Zeros for one sequence. Its last open axis, which counts past tokens, is empty."""
    stated = list(spec.shape or ())
    if len(stated) == 4 and stated[2:] == [None, None]:  # onnxruntime-genai leaves a head's size open too
        stated[3] = _find_head_size(tokenizer, spec) // (
            2 if spec.dtype == np.uint8 else 1
        )  # which packs 4 bits
    shape = [size or 1 for size in stated]
    if open_axes := [axis for axis, size in enumerate(stated) if axis and size is None]:
        shape[open_axes[-1]] = 0
    return np.zeros(shape, spec.dtype)


def _find_head_size(tokenizer: Tokenizer, spec: InputSpec) -> int:
    widths, heads = map(tokenizer.find_settings, ("hidden_size", "num_attention_heads"))
    with suppress(IndexError, TypeError, ValueError, ZeroDivisionError):
        return int((tokenizer.find_settings("head_size", "head_dim") or [widths[0] // heads[0]])[0])
    raise TracediffError(
        f"The cache {spec} leaves the size of a head open. Put the model's genai_config.json or config.json "
        f"beside {tokenizer.path}."
    )


def _widen_mask(mask: Array, spec: InputSpec, past: int) -> Array:
    """Mask out a cache of fixed size, whose `past` slots come before the tokens or include them."""
    spare = max(((spec.shape or (None,))[-1] or past + len(mask)) - len(mask), 0)
    return np.pad(mask, (spare, 0) if spare == past else (0, spare))


def _fill(spec: InputSpec, row: Array) -> Array:
    """Repeat `row` for a batch of fixed size."""
    batch = (1,) if spec.shape is None else spec.shape[: len(spec.shape) - row.ndim]
    values = np.broadcast_to(row, (*(size or 1 for size in batch), *row.shape))
    return values if spec.dtype is None or spec.dtype.kind in "iu" else values.astype(spec.dtype)


def find_template(tokenizer: Tokenizer) -> str | None:
    if (file := tokenizer.path.with_name("chat_template.jinja")).is_file():
        return read_text(file)
    stated = tokenizer.config.get("chat_template")
    if isinstance(stated, list):
        return next((own.get("template") for own in stated if own.get("name") == "default"), None)
    return stated


def encode_prompt(text: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Tokenize a prompt; with a chat template, as the user's one message."""
    if not (template := find_template(tokenizer)):
        return tuple(tokenizer.library.encode(text).ids)

    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    # A template is a stranger's code. These are the settings of transformers, for which it was written.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        chat = sandbox.from_string(re.sub(r"(?<={%)(-?\s*)(end)?generation\b", r"\1\2with", template)).render(
            _list_special_tokens(tokenizer),
            messages=[{"role": "user", "content": text}],
            add_generation_prompt=True,
            raise_exception=refuse,
            strftime_now=time.strftime,
            tools=None,
        )
    except Exception as error:  # it may raise anything
        raise TracediffError(
            f"The chat template beside {tokenizer.path} failed: {error}. Correct it, or give a copy of "
            "tokenizer.json alone, and write the prompts out in full."
        ) from error
    return tuple(tokenizer.library.encode(chat, add_special_tokens=False).ids)


def find_stop_tokens(tokenizer: Tokenizer) -> set[int]:
    end = _list_special_tokens(tokenizer).get("eos_token", "<|endoftext|>")
    stated = [tokenizer.library.token_to_id(end), *tokenizer.find_settings("eos_token_id")]
    return {
        own for ids in stated for own in (ids if isinstance(ids, list) else [ids]) if isinstance(own, int)
    }


def _list_special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    stated = {name: own for name, own in tokenizer.config.items() if name.endswith("_token")}
    texts = {name: own.get("content") if isinstance(own, dict) else own for name, own in stated.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def read_pairs(path: Path, tokenizer: Tokenizer) -> list[Line]:
    """Read each row as a sample. Columns of numbers or labels are left out, and so are a header and lines above it."""
    rows = _split(read_text(path), path)
    first = next((number for number, row in rows.items() if sum(map(bool, row)) > 1), 0)
    titles = rows.get(first, [])
    has_header = _is_header(titles, [row for number, row in rows.items() if number > first])
    body = {number: row for number, row in rows.items() if number > first or not has_header}
    columns = [
        place
        for place, title in enumerate(titles)
        if any(re.search(r"[^\W\d_]", "".join(row[place : place + 1])) for row in body.values())
        and not (has_header and _OTHER_TITLE.fullmatch(title))
    ]
    titled = [place for place in columns if has_header and _TEXT_TITLE.fullmatch(titles[place])]
    titled.sort(key=lambda place: not _FIRST_TITLE.fullmatch(titles[place]))
    if len(columns := titled if len(titled) == 2 else columns) != 2:
        raise TracediffError(
            f"Expected two columns of text in {path}, but found {len(columns) or 1}. Title them sentence1 and "
            f"sentence2, in a header of one line. {_FOR_SINGLE}"
        )
    for number, row in body.items():
        if any(row[len(titles) :]) or len(row) <= max(columns) or not all(row[place] for place in columns):
            raise TracediffError(
                f"Line {number} of {path} is no pair of texts in {pluralize(len(titles), 'column')}: "
                f"{first_few(repr(cell[:30]) for cell in row)}. Complete it, or quote a text that has a comma."
            )
    unread = [number for number in rows if number not in body and (number != first or len(titled) != 2)]
    if unread:
        warn("unread-lines", f"Not read in {path.name}, as they are titles: lines {first_few(unread)}.")
    return [Line(row[columns[0]], path, number, tokenizer, row[columns[1]]) for number, row in body.items()]


def _split(text: str, path: Path) -> Rows:
    """Split at the separator that gives most rows the same number of cells, two or more."""
    readings = []
    # Data sets' TSV files hold quotes as they are, and a spreadsheet's are quoted as CSV is.
    for mark, quote in (("\t", '"'), ("\t", None), (";", '"'), (",", '"'), ("|", '"')):
        with suppress(csv.Error):
            quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
            reader = csv.reader(
                io.StringIO(text), delimiter=mark, quoting=quoting, skipinitialspace=True, strict=True
            )
            rows, start = Rows(), 1
            for row in reader:
                rows[start], start = [cell.strip() for cell in row], reader.line_num + 1
            readings.append({number: row for number, row in rows.items() if any(row)})

    def count_alike(rows: Rows) -> int:
        widths = [len(row) for row in rows.values() if len(row) > 1]
        return max(map(widths.count, set(widths)), default=0)

    if not any(map(count_alike, readings)):
        raise TracediffError(f"Found no columns in {path}. Check its quotes. {_FOR_SINGLE}")
    return max(readings, key=count_alike)


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """Titles are all known ones; or single words, with a known one among them or only sentences below."""
    known = [_TEXT_TITLE.fullmatch(cell) or _OTHER_TITLE.fullmatch(cell) for cell in row if cell]
    has_sentences = bool(below) and all(any(" " in cell for cell in other) for other in below)
    return all(known) or ((any(known) or has_sentences) and not any(" " in cell for cell in row))
