"""The checkpoint that an engine is held against, with its tokenizer and its reference."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from layerdiff.tools.check.api import Prompt
from layerdiff.tools.check.errors import CheckError
from layerdiff.tools.replay.opening import open_checkpoint
from layerdiff.tools.replay.recording import ReplayError
from layerdiff.tools.replay.reference import Options, Reference
from layerdiff_core.errors import first_line


class Subject:
    """Making one raises for whatever is wrong with the checkpoint, before an engine is started."""

    def __init__(self, source: str, revision: str | None, options: Options) -> None:
        if "@" in source and not Path(source).exists():  # as transformers serve spells a revision
            source, _, revision = source.partition("@")
        self.checkpoint = open_checkpoint(source, revision)
        self.source = self.checkpoint.source
        self.reference = Reference(self.checkpoint, "", options)
        self.tokenizer = self.checkpoint.load(transformers.AutoTokenizer, "tokenizer")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise CheckError(f'"{source}" has no tokenizer files. Add them, or give --model.')
        self.generation: Any = self.reference.model.generation_config
        with suppress(OSError):
            self.generation = transformers.GenerationConfig.from_pretrained(
                source, revision=revision
            )

    def is_of(self, source: str) -> bool:
        """Whether a recorded name means this checkpoint. A name unknown here is taken to."""
        if source.partition("@")[0] == self.source:
            return True
        try:
            return open_checkpoint(source).files[0].resolve() == self.checkpoint.files[0].resolve()
        except ReplayError:
            return True

    def use_root(self, root: str) -> None:
        """A multimodal checkpoint has several classes, whose modules have different paths."""
        recorded = getattr(transformers, root, None)
        is_other = recorded is not None and recorded is not type(self.reference.model)
        if is_other and getattr(recorded, "config_class", None) is type(self.checkpoint.config):
            self.reference = Reference(self.checkpoint, root, self.reference.options)

    def check_prompts(self, prompts: list[Prompt]) -> None:
        for prompt in (each for each in prompts if not isinstance(each, str)):
            try:
                self.tokenizer.apply_chat_template(prompt, tokenize=False)
            except Exception as error:  # a template can raise anything
                raise CheckError(
                    f'The chat template of "{self.source}" cannot take the messages in --prompts: '
                    f"{first_line(error)[:200]}"
                ) from None
