"""Comparing the settings of a run's model and tokenizer with those of the run that gave it its weights."""

from collections.abc import Collection

from experiment.provenance.local_files import TOKENIZER_NAME
from experiment.run.differences import paths_of_use, settings_of


def differences_from_parent(
    parent_config: str, config: str, inherited_keys: Collection[str] = ()
) -> list[str]:
    """Return a line such as `GPT2Config.n_head: 2 → 4` for each model or tokenizer setting that was changed.

    The arguments are the YAML texts of two runs. The parent is the run whose weights the other starts from.
    The new run may wrap the model or give it another head, so components are paired by class and not by their
    position in the config. `inherited_keys` were set to load the parent's own files, so they are left out.
    """
    before, after = arguments_by_class(parent_config), arguments_by_class(config)
    lines = []
    for name in after:
        if len(before.get(name, ())) == len(after[name]):
            for old, new in zip(before[name], after[name], strict=True):
                lines += [
                    f"{name}.{key}: {old.get(key, '(not set)')} → {new.get(key, '(not set)')}"
                    for key in old | new
                    if old.get(key) != new.get(key) and key not in inherited_keys
                ]
    old_names, new_names = (sorted(filter(TOKENIZER_NAME.search, names)) for names in (before, after))
    if old_names and new_names and not set(old_names) & set(new_names):
        lines.append(f"{', '.join(old_names)} → {', '.join(new_names)}")
    return lines


def arguments_by_class(config: str) -> dict[str, list[dict[str, str]]]:
    """Return the arguments of the model's and the tokenizers' components in an experiment's YAML text.

    Each class name maps to a list with one dict of arguments for each use of the class. Arguments that are
    themselves components, or `^name` references, are left out.
    """
    settings = settings_of(config)
    prefixes = [path.removesuffix("class") for path in settings if path.endswith(".class")]
    components: dict[str, list[dict[str, str]]] = {}
    for prefix in prefixes:
        name = settings[f"{prefix}class"].rpartition(".py:")[2]
        uses = paths_of_use(f"{prefix}class", settings)
        if TOKENIZER_NAME.search(name) or any(use.startswith("structure.builder.model") for use in uses):
            inner_prefixes = tuple(
                inner for inner in prefixes if inner.startswith(prefix) and inner != prefix
            )
            arguments = {
                path.removeprefix(prefix): value
                for path, value in settings.items()
                if path.startswith(prefix)
                and not path.startswith(inner_prefixes)
                and not value.startswith("^")
            }
            del arguments["class"]
            components.setdefault(name, []).append(arguments)
    return components
