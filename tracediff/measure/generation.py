"""Have the reference answer each prompt, and follow those answers with a candidate, step by step on its own cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral

import numpy as np

from tracediff.backends.options import RunOptions
from tracediff.backends.session import Run, Session
from tracediff.backends.stream import split_name
from tracediff.base.arrays import Array, Kept, Spool, Tensors
from tracediff.base.errors import TracediffError, first_few, make_argument_error, warn
from tracediff.base.progress import track
from tracediff.data.inputs.samples import Inputs
from tracediff.data.inputs.text import Line, assign_roles, encode_prompt, find_stop_tokens, find_template
from tracediff.graph.model import InputSpec, Model
from tracediff.judging.agreement import Agreement, Generation, Parting, compare_top_classes

_SHOWN_TOKENS = 12  # before and after the texts part
_KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class Decoder:
    run: Run
    specs: Sequence[InputSpec]

    @classmethod
    def open(cls, model: Model, options: RunOptions) -> "Decoder":
        return cls(Session(model, options, is_plain=True).run, model.inputs)

    def read(self, prompt: Inputs, tokens: Sequence[int], cache: Tensors) -> tuple[Array, Tensors]:
        """Give the logits by position, and the next cache. A `cache` holds all of the tokens but the last."""
        sample = _change_line(prompt, tokens=tuple(tokens), cached=len(tokens) - 1 if cache else 0)
        outputs = self.run(sample.feed(0, self.specs) | cache)
        logits = outputs.get("logits", next(iter(outputs.values())))
        if logits.shape[-1] < _find_line(prompt).tokenizer.library.get_vocab_size() / 2:
            raise TracediffError(
                f"--generate needs a score for each token, but the model's output has {logits.shape[-1]} columns. "
                "Give a decoder with its head, and its own tokenizer."
            )
        grown = {_name_cache(name): values for name, values in outputs.items()}
        caches = [spec.name for spec, role in assign_roles(self.specs).items() if role == "cache"]
        if unfed := [name for name in caches if _name_cache(name) not in grown]:
            raise TracediffError(
                f"--generate found no output that feeds {first_few(unfed, 2)}. Name them as past_key_values.0.key "
                "and present.0.key are, or use tracediff record."
            )
        rows = logits.reshape(-1, logits.shape[-1]).astype(np.float32, copy=False)
        return rows, {name: grown[_name_cache(name)] for name in caches}

    def decode(self, prompt: Inputs, tokens: Sequence[int], cache: Tensors) -> Iterator[Array]:
        """Yield the logits of each step of greedy decoding, up to a stop token."""
        stops, tokens = find_stop_tokens(_find_line(prompt).tokenizer), list(tokens)
        while True:
            logits, cache = self.read(prompt, tokens, cache)
            yield logits[-1].copy()
            tokens.append(int(logits[-1].argmax()))
            if tokens[-1] in stops:
                return


@dataclass(frozen=True)
class Answers:
    inputs: Inputs  # each prompt with its answer, whose last token is never read
    logits: dict[tuple[int, ...], Kept]  # the reference's at each step, by those tokens

    @property
    def lengths(self) -> dict[tuple[int, ...], int]:
        return {tokens: len(logits()) for tokens, logits in self.logits.items()}

    def follow(self, candidate: Decoder, prompts: Inputs) -> Generation:
        """Measure a candidate on some of `inputs`."""
        steps, at_once, texts, agreement = [], [], list[Parting](), None
        for prompt in track(prompts.list_alone(), "Following the answers"):
            line = _find_line(prompt)
            expected = self.logits[line.tokens]()
            logits, parting = _follow_answer(candidate, prompt, expected.argmax(1).tolist())
            own: Agreement = compare_top_classes("token", expected, logits, False)
            agreement = agreement + own if agreement else own
            steps.append(_compare_steps(expected, logits))
            whole = candidate.read(prompt, line.tokens, {})[0][-len(expected) :]
            at_once.append(_compare_steps(expected[-len(whole) :], whole))
            texts += [parting] if parting else []
        figures = (float(mean) for rows in (steps, at_once) for mean in np.concatenate(rows).mean(axis=0))
        return Generation(
            prompts=len(steps),
            tokens=sum(map(len, steps)),
            **dict(zip(("kept", "kl", "kept_at_once", "kl_at_once"), figures, strict=True)),
            is_sound=bool(agreement and agreement.is_sound),
            has_template=bool(find_template(line.tokenizer)),
            texts=texts,
        )


def answer_prompts(reference: Decoder, inputs: Inputs, most: int) -> Answers:
    """Decode up to `most` tokens after each prompt."""
    if not isinstance(most, Integral) or isinstance(most, bool) or most < 1:
        raise make_argument_error("generate", "a number of tokens, 1 or more", most)
    samples, kept, spool = [], dict[tuple[int, ...], Kept](), Spool(_KEPT_BYTES)
    for prompt in track(inputs.list_alone(), "Generating"):
        line = _find_line(prompt)
        tokens = encode_prompt(line.text, line.tokenizer)
        room = (line.tokenizer.limit or len(tokens) + most) - len(tokens) + 1
        if not tokens or room < 1:
            raise TracediffError(
                f"The prompt {prompt.labels[0]} is empty or too long: {len(tokens)} tokens. Remove it."
            )
        if room < most:
            warn(
                "truncated-text",
                f"Some answers end at the tokenizer's limit of {line.tokenizer.limit} tokens.",
            )
        logits = np.stack(list(islice(reference.decode(prompt, tokens, {}), min(most, room))))
        if np.isnan(logits).any():
            raise TracediffError(
                f"The reference gives NaN for {prompt.labels[0]}, so it has no answer. Check it."
            )
        tokens += tuple(logits.argmax(1).tolist()[:-1])
        kept[tokens] = spool.keep(logits)
        samples += _change_line(prompt, tokens=tokens).samples
    return Answers(replace(inputs, samples=samples), kept)


def _follow_answer(candidate: Decoder, prompt: Inputs, answer: list[int]) -> tuple[Array, Parting | None]:
    """Feed the candidate the reference's tokens. Where it first chooses another, also let it go its own way."""
    line, rows, cache, parting = _find_line(prompt), [], Tensors(), None
    for place, token in enumerate(answer):
        tokens = line.tokens[: len(line.tokens) - len(answer) + 1 + place]
        logits, cache = candidate.read(prompt, tokens, cache)
        rows.append(logits[-1].copy())
        if (chosen := int(logits[-1].argmax())) != token and not parting:
            count = (
                0
                if chosen in find_stop_tokens(line.tokenizer)
                else min(_SHOWN_TOKENS, len(answer) - place) - 1
            )
            own = (
                int(row.argmax()) for row in islice(candidate.decode(prompt, [*tokens, chosen], cache), count)
            )
            shared = answer[max(place - _SHOWN_TOKENS, 0) : place]
            both = (shared + rest for rest in (answer[place : place + _SHOWN_TOKENS], [chosen, *own]))
            texts = (line.tokenizer.library.decode(ids, skip_special_tokens=False) for ids in both)
            parting = Parting(prompt.labels[0], place, *texts)
    return np.stack(rows), parting


def _compare_steps(reference: Array, candidate: Array) -> Array:
    """For each step: whether the token is kept, and the KL divergence in nats."""
    # NaN counts as a flat guess, and a token that is ruled out as very unlikely, so that the mean stays a number.
    clean = (np.nan_to_num(rows.astype(float), posinf=1e4, neginf=-1e4) for rows in (reference, candidate))
    centred = (rows - rows.max(1, keepdims=True) for rows in clean)
    first, second = (rows - np.log(np.exp(rows).sum(1, keepdims=True)) for rows in centred)
    is_kept = (reference.argmax(1) == candidate.argmax(1)) & ~np.isnan(candidate).any(1)
    return np.column_stack([is_kept, (np.exp(first) * (first - second)).sum(1).clip(0)])


def _name_cache(name: str) -> tuple[str, ...]:
    """What the names of a cache's input and output have in common."""
    return tuple(split_name(name.replace("key_values", "")))


def _find_line(prompt: Inputs) -> Line:
    line = next((part for part in prompt.samples[0].values() if isinstance(part, Line)), None)
    if line is None or line.second:
        raise TracediffError(
            f"--generate starts from prompts, but found {prompt.labels[0]}. Give -i a .txt with one on each line, "
            "and --tokenizer."
        )
    if line.length:
        raise TracediffError(
            f"--generate needs a cache that grows, but a model takes exactly {line.length} tokens. "
            "Save its steps with tracediff record."
        )
    return line


def _change_line(prompt: Inputs, tokens: tuple[int, ...], cached: int = 0) -> Inputs:
    line = _find_line(prompt)
    changed = replace(line, tokens=tokens, cached=cached)
    return replace(
        prompt, samples=[{key: changed if p is line else p for key, p in prompt.samples[0].items()}]
    )
