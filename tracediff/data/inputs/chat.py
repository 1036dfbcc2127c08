"""Read how a model is prompted and where it stops, from the files beside its tokenizer."""

import re
import time
from typing import NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tracediff.base.errors import TracediffError
from tracediff.data.inputs.text import Tokenizer, read_text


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
