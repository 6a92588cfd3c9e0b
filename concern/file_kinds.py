"""Identifying a file or folder that was given as weights, but cannot be loaded as weights.

These guesses only affect an error message. They prevent an intact file from being reported as damaged.
"""

import json
import pickletools
import re
import zipfile
from contextlib import suppress
from pathlib import Path

MAX_JSON_BYTES = 50_000_000
TEXT_SUFFIXES = (".yaml", ".yml", ".toml", ".py", ".jsonl", ".txt", ".md", ".log", ".dvc")
CONVERT = "save its weights as a state dict or as safetensors, with the program that wrote it"
NAME_CHECKPOINT = "name a checkpoint, such as model/final in a run folder"
NAME_ORIGINAL = "name the checkpoint that it was exported from"

# Each entry has a pattern for a file's first bytes, and what to say after the file's name.
PLACEHOLDERS = {
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    rb"/annex/objects/": "is a git-annex pointer; fetch the file itself with `git annex get`",
}
OTHER_FORMATS = {
    # An ONNX model starts with its version, and then the tag of another of its fields.
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": (
        f"is an ONNX file, which cannot be loaded into a model; {NAME_ORIGINAL}, "
        "or run it with `labrig predict`"
    ),
    rb"GGUF": f"is a GGUF file; {NAME_ORIGINAL}",
    rb"....TFL3": f"is a TensorFlow Lite model; {NAME_ORIGINAL}",
    rb"\x89HDF": f"is an HDF5 file, such as Keras writes; {CONVERT}",
    rb"\x93NUMPY": f"is a NumPy array; {CONVERT}",
    rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "is a compressed file or a tar archive; unpack it first"
    ),
    rb"\x89PNG|\xff\xd8\xff|II\*\x00|MM\x00\*|GIF8|RIFF....WEBP|%PDF": (
        f"is an image or a PDF, and not weights; {NAME_CHECKPOINT}"
    ),
}


def describe_start(path: Path, descriptions: dict[bytes, str]) -> str | None:
    """Return the first of the `descriptions` whose pattern matches the file's first bytes, or None."""
    with path.open("rb") as file:
        first_bytes = file.read(512)
    for pattern, description in descriptions.items():
        if re.match(pattern, first_bytes, re.DOTALL):
            return description
    return None


def describe_other_file(path: Path) -> str | None:
    """Return the end of an error message for a file that is not weights, such as "is a GGUF file; …".

    The caller puts the file's name in front. Return None if the format is not recognised, in which case the
    file may be damaged weights.
    """
    if description := describe_start(path, PLACEHOLDERS | OTHER_FORMATS):
        return description
    if path.suffix.lower() in TEXT_SUFFIXES or is_json(path):
        return f"is a text file, and not weights; {NAME_CHECKPOINT}"
    if is_one_pickle(path):
        return f"is a pickle that torch.save did not write; {CONVERT}"
    return None


def is_json(path: Path) -> bool:
    """Return whether a file holds one JSON object."""
    with suppress(ValueError, RecursionError):
        return path.stat().st_size <= MAX_JSON_BYTES and isinstance(json.loads(path.read_bytes()), dict)
    return False


def is_whole_safetensors(path: Path) -> bool:
    """Return whether a file has a safetensors header, and exactly the size that the header gives."""
    with (
        suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError),
        path.open("rb") as file,
    ):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, MAX_JSON_BYTES)))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        return path.stat().st_size == 8 + length + max(ends)
    return False


def is_one_pickle(path: Path) -> bool:
    """Return whether a file is exactly one pickle. Its opcodes are only parsed, so no code is run."""
    with suppress(ValueError, MemoryError), path.open("rb") as file:
        instruction_names = [instruction.name for instruction, _, _ in pickletools.genops(file)]
        return instruction_names[0] == "PROTO" and not file.read(1)
    return False


def describe_other_archive(path: Path) -> str | None:
    """Return the end of an error message for a zip file that is not weights, such as "is a Keras model; …".

    The caller puts the file's name in front. Return None if torch.save wrote the file.
    """
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    inner_names = {name.partition("/")[2] or name for name in names}  # torch adds a top folder.
    if inner_names & {"archive_format", "serialized_exported_program.json"}:
        return f"is a program from torch.export (.pt2), and opening it could run any code; {NAME_ORIGINAL}"
    if "constants.pkl" in inner_names:
        return (
            "is a TorchScript program, and opening it could run any code; if you trust it, save its weights "
            "with `torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)`"
        )
    if inner_names & {"data.pkl", "version"}:
        return None
    if names and all(name.endswith(".npy") for name in names):
        return f"is an archive of NumPy arrays; {CONVERT}"
    if "model.weights.h5" in names:
        return f"is a Keras model; {CONVERT}"
    return "is a zip archive that torch.save did not write; unpack it first"


def describe_model_folder(folder: Path) -> str | None:
    """Return the end of an error message for another library's model folder, given instead of a checkpoint.

    The text says what the folder is and what to do, and the caller puts the folder's name in front. Return
    None if the folder is not recognised.
    """
    if (folder / "adapter_config.json").is_file():
        return (
            "is the folder of a peft adapter, and not a checkpoint; "
            "make `peft.PeftModel.from_pretrained` of it the experiment's model"
        )
    if (folder / "config.json").is_file():
        return (
            "is the folder of a Hugging Face model, and not a checkpoint; "
            "give it to `from_pretrained` as the experiment's model, or name a file of weights in it"
        )
    if any(folder.glob("*.distcp")):
        return (
            "holds the shards that torch.distributed.checkpoint wrote; name the folder above it if that is "
            "labrig's checkpoint, or join them with `python -m torch.distributed.checkpoint.format_utils`"
        )
    return None
