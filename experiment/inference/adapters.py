"""Writing a peft adapter so that it names its true base: the model that it was trained on."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from concern.tensors import is_identical
from experiment.inference.converting import silenced
from experiment.inference.outside import open_pretrained
from experiment.inference.preprocessors import published_preprocessors, tokenizer_among
from experiment.model.weights import first_few

CONFIG_FILE = "adapter_config.json"
# These settings of a transformers config do not change what a model of a given class computes.
IDLE_SETTINGS = ("transformers_version", "architectures", "use_cache")


def save_adapters(model: Any, folder: Path) -> None:
    """Write a PeftModel's active adapter into `folder`, and each other adapter into a subfolder of its name.

    peft itself puts only an adapter named `default` at the top, where `from_pretrained` looks.
    """
    for name in model.peft_config:
        destination = folder if name == model.active_adapters[0] else folder / name
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            model.save_pretrained(scratch, selected_adapters=[name])
            destination.mkdir(exist_ok=True)
            for file in [path for path in Path(scratch).rglob("*") if path.is_file()]:
                shutil.move(file, destination / file.name)


def name_base(folder: Path, name: str | Path, revision: str | None = None, is_final: bool = False) -> None:
    """Make each adapter in `folder` name this base model.

    `is_final` says that the base has the weights that training used. An initialisation that changes those
    weights, such as PiSSA's, must then not run again when the adapter is opened.
    """
    for file in folder.rglob(CONFIG_FILE):
        settings = json.loads(file.read_text()) | {"base_model_name_or_path": str(name), "revision": revision}
        if is_final:
            file.with_name("README.md").unlink(missing_ok=True)  # peft's model card names the earlier base.
            if isinstance(settings.get("init_lora_weights"), str):
                settings["init_lora_weights"] = True
        file.write_text(json.dumps(settings, indent=2, sort_keys=True))


def embed_base(folder: Path, base_folder: Path) -> None:
    """Make transformers open the adapter in `folder` on the base in its subfolder, wherever both are moved.

    transformers ignores the base that an adapter names if the adapter's folder is a complete model. So the
    folder gets the base's config, and an index of weights that leads into the subfolder.
    """
    weight_map: dict[str, str] = {}
    for file in sorted(base_folder.glob("*.safetensors")):
        with safe_open(file, "pt") as weights:
            weight_map |= dict.fromkeys(weights.keys(), file.relative_to(folder).as_posix())
    if weight_map and (base_folder / "config.json").exists():
        shutil.copy(base_folder / "config.json", folder)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def difference_from_base(
    model: Any, folder: Path, name: str, revision: str | None, preprocessors: Sequence[Any]
) -> str | None:
    """Return why the adapter in `folder` on the published base `name` is not the trained `model`, or None.

    The base is opened with no further argument, as the adapter's user will open it. The result is a phrase
    for a message.
    """
    base = model.get_base_model()
    if not name:
        return "it was not loaded from files"
    try:
        with silenced():
            # Without its quantisation, a large base might not fit in memory, so that is compared first.
            published_config = type(base.config).from_pretrained(name, revision=revision)
            if hasattr(base.config, "quantization_config") != hasattr(
                published_config, "quantization_config"
            ):
                return f"it is quantised differently from {name}"
            reopened = open_pretrained(type(base), str(folder), model.active_adapters[0])
            published_tokenizer = tokenizer_among(published_preprocessors(name, revision))
    except Exception as error:  # A head or an embedding of another size shows as any kind of error.
        return f"the adapter does not open on {name} as it is ({type(error).__name__})"
    if settings := sorted(set(differing_settings(base, reopened.get_base_model()))):
        return f"it differs from {name} in {first_few(settings)}"
    if weights := differing_weights(model, reopened):
        return f"it differs from {name} in {len(weights)} of its weights, such as {weights[0]}"
    # A pipeline takes the tokenizer from the base's folder, and not from the adapter's.
    tokenizer = tokenizer_among(preprocessors)
    if tokenizer and not (published_tokenizer and published_tokenizer.get_vocab() == tokenizer.get_vocab()):
        return f"{name} does not have the run's tokenizer"
    return None


def differing_weights(trained: Any, reopened: Any) -> list[str]:
    """Return the keys of the state dict in which a reopened PeftModel differs from the trained one."""
    state = trained.state_dict()
    return [
        key
        for key, tensor in reopened.state_dict().items()
        # peft keeps an unused original copy of each module in `modules_to_save`.
        if ".original_module." not in key and not is_identical(tensor, state.get(key))
    ]


def differing_settings(first_model: Any, second_model: Any) -> Iterator[str]:
    """Yield the name of each setting in which the configs or the generation configs of two models differ."""
    for attribute in ("config", "generation_config"):
        configs = [getattr(model, attribute, None) for model in (first_model, second_model)]
        first, second = (effective_settings(config.to_dict() if config else {}) for config in configs)
        yield from (key for key in first | second if first.get(key) != second.get(key))


def effective_settings(settings: Any) -> Any:
    """Return a transformers config's dict without the entries that only record where it came from."""
    if not isinstance(settings, dict):
        return list(settings) if isinstance(settings, tuple) else settings
    return {
        key: effective_settings(value)
        for key, value in settings.items()
        if not str(key).startswith("_")
        and key not in IDLE_SETTINGS
        # A classifier notes this default when it first gets labels.
        and (key, value) != ("problem_type", "single_label_classification")
    }


def remove_adapters(model: Any) -> Any:
    """Take all adapters out of a PeftModel, in place, and return its base model."""
    import peft

    base = model.get_base_model()
    for name, module in list(base.named_modules(remove_duplicate=False)):
        if isinstance(module, peft.utils.ModulesToSaveWrapper):  # The adapter has the trained copy.
            parent, _, child = name.rpartition(".")
            setattr(base.get_submodule(parent), child, module.original_module)
    return base if model.active_peft_config.is_prompt_learning else model.unload()
