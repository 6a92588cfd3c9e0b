"""What the exported folder of a chat model holds beside its weights."""

import copy
from collections.abc import Mapping
from typing import Any

from experiment.inference.data_task import FolderParts
from experiment.inference.trained import LoadedModel
from experiment.tasks.chat.prompts import Prompter
from experiment.tasks.language.answering import generator_of
from structure.chat.preferences import REFERENCE, PreferenceModel
from structure.language.text_generator import pad_prompts

# The folder is checked on these, so an export needs none of the run's data.
EXAMPLE_PROMPTS = (
    "Hello!",
    "What is 12 times 34? Explain each step.",
    "Translate into English: Où est la gare ?",
)


def chat_parts(trained: LoadedModel) -> FolderParts:
    """Return the run's tokenizer, some prompts to check the folder on, and the run's way to generate.

    DPO's frozen reference is removed from the model, since only training needs it.
    """
    module: Any = trained.module
    if isinstance(trained.model, PreferenceModel) and REFERENCE in getattr(module, "peft_config", ()):
        module.delete_adapter(REFERENCE)
    generator = generator_of(trained)
    prompter = Prompter.of_run(trained, generator.tokenizer)
    examples = [pad_prompts([prompter.ask({"prompt": text})[0]], on_left=True) for text in EXAMPLE_PROMPTS]
    tokenizer = copy.copy(prompter.tokenizer)
    if tokenizer.chat_template:
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, prompter.template_args)
    return FolderParts([tokenizer], examples, generator.generation_settings(module))


def with_defaults(template: Any, variables: Mapping[str, Any]) -> Any:
    """Return a chat template in which these variables have their values unless a caller gives others.

    A server knows nothing of the `template_args` with which the model was trained.
    """
    if isinstance(template, Mapping):  # A tokenizer may have another template for tools.
        return {name: with_defaults(text, variables) for name, text in template.items()}
    # The empty output keeps Jinja from dropping a line break at the start of the template.
    default = "{{% if {0} is not defined %}}{{% set {0} = {1!r} %}}{{% endif %}}{{{{ '' }}}}"
    return "".join(default.format(name, value) for name, value in variables.items()) + template
