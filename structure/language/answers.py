"""Scoring and showing the answers that a TextGenerator gives."""

import logging
from dataclasses import dataclass
from typing import Any

from concern.digests import digest
from concern.errors import InputError
from structure.language.generating import replace_unprintable
from structure.language.text_generator import Answer

SHOWN_CHARACTERS = 1000  # This much of a prompt's end is shown, and of a true answer's start.


@dataclass
class ExactMatch:
    """Score the fraction of generated answers that equal the true one, apart from the spaces around them.

    Args:
        ignore_case: Whether capital and small letters count as the same.
    """

    ignore_case: bool = False

    main_metric = "exact_match"
    higher_is_better = True

    def validate_measure(self, batch: Any, output: Any) -> list[bool]:
        """Return whether each answer is right, for the samples that have a prompt and a true answer."""
        return [
            self.normalize(answer.text) == self.normalize(answer.reference)
            for answer in require_answers(output, self)
            if answer.text is not None and answer.reference is not None
        ]

    def normalize(self, text: str) -> str:
        """Return the form of a text that is compared."""
        return text.strip().casefold() if self.ignore_case else text.strip()

    def gather_measure(self, raws: list[list[bool]], logger: logging.Logger) -> dict[str, float]:
        """Return the whole set's `exact_match`."""
        count = sum(map(len, raws))
        if not count:
            raise InputError(
                "ExactMatch has nothing to score, since no sample has both a prompt and a true answer"
            )
        return {"exact_match": sum(map(sum, raws)) / count}


class SampleAnswers:
    """Show each prompt with the model's answer and the true one, as text."""

    def visualize(self, batch: Any, output: Any, interested: Any) -> dict[str, str]:
        """Return a text for each generated answer, under a name that its sample has at every validation."""
        return {
            f"answer_{digest([answer.prompt, answer.reference]):08x}": describe_answer(answer)
            for answer in require_answers(output, self)
            if answer.text is not None
        }


def describe_answer(answer: Answer) -> str:
    """Return the end of the prompt, the generated answer and the start of the true one, under headings."""
    parts = []
    if prompt := answer.prompt.strip():
        ellipsis = "…" if len(prompt) > SHOWN_CHARACTERS else ""
        parts.append(f"[prompt]\n{ellipsis}{prompt[-SHOWN_CHARACTERS:]}")
    parts.append(f"[answer{', cut at the limit of its length' if answer.is_cut else ''}]\n{answer.text}")
    if answer.reference is not None:
        ellipsis = "…" if len(answer.reference) > SHOWN_CHARACTERS else ""
        parts.append(f"[true answer]\n{answer.reference[:SHOWN_CHARACTERS]}{ellipsis}")
    return replace_unprintable("\n".join(parts))


def require_answers(output: Any, component: Any) -> list[Answer]:
    """Return a batch's output if it is a list of answers, and otherwise raise InputError."""
    if not (isinstance(output, list) and all(isinstance(answer, Answer) for answer in output)):
        raise InputError(
            f"{type(component).__name__} needs generated text; set `structure.representer` to a TextGenerator"
        )
    return output
