"""Opening and running an export as its user will: with its own library, and without labrig.

`NewProcess` runs this file as a script. It must import nothing of labrig, and each function imports only the
libraries that it needs.
"""

import gc
import importlib
import io
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

MAX_COMPARED_VALUES = 1 << 20  # A language model's logits for a single sample can take gigabytes.
FATAL_ONLY = 4  # This is the log level at which ONNX Runtime does not print the errors that it raises.


def open_pretrained(model_class: Any, folder: str, adapter_name: str | None) -> Any:
    """Return the model in a folder that `save_pretrained` wrote, in eval mode.

    With an `adapter_name`, the folder has a peft adapter, which is put on the base model that it names.
    `model_class` is then the class of that base model.
    """
    if adapter_name is None:
        return model_class.from_pretrained(folder).eval()
    import peft

    adapter = peft.PeftConfig.from_pretrained(folder)
    base = model_class.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision)
    return peft.PeftModel.from_pretrained(base, folder, adapter_name).eval()


def answers_of(model: Any, examples: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Call a model with each dict of keyword arguments, and return each output's tensors by name.

    Of a very large tensor, only evenly spaced values are returned.
    """
    import torch

    for module in model.modules():
        # On some CPUs, a 4-bit layer of bitsandbytes would round its weights once more before it predicts.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    answers = []
    for keywords in examples:
        torch.manual_seed(0)  # Some models, such as masked autoencoders, draw random numbers in eval mode.
        with torch.no_grad():
            output = model(**pickle.loads(pickle.dumps(keywords)))  # A model may change its arguments.
        if not isinstance(output, Mapping):
            output = dict(enumerate(output if isinstance(output, tuple | list) else [output]))
        tensors = {str(name): value for name, value in output.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            if tensor.numel() > MAX_COMPARED_VALUES:
                tensors[name] = tensor.flatten()[:: tensor.numel() // MAX_COMPARED_VALUES | 1].clone()
        answers.append(tensors)
    return answers


def behaviour_of(tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
    """Return what a tokenizer does, as values that are equal for two tokenizers that work alike."""
    return {
        "tokens": [list(tokenizer(text)["input_ids"]) for text in texts],
        "vocabulary": tokenizer.get_vocab(),
        "special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id),
        "padding side": tokenizer.padding_side,
        "chat template": tokenizer.chat_template,
    }


class Opener:
    """The requests that the new process answers. It keeps the graph that it opened last, for `run`."""

    def open_onnx(self, content: bytes, threads: int) -> None:
        """Open the bytes of an ONNX file. `run` then takes and returns NumPy arrays."""
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        self.graph = lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))

    def open_program(self, content: bytes, libraries: Sequence[str]) -> None:
        """Open the bytes of a .pt2 file, after importing the `libraries` that define its custom operators."""
        import torch

        for library in libraries:
            importlib.import_module(library)
        module = torch.export.load(io.BytesIO(content)).module()
        self.graph = torch.no_grad()(lambda inputs: module(*inputs.values()))

    def run(self, inputs: dict[str, Any]) -> Any:
        """Return the open graph's outputs for these inputs by name."""
        return self.graph(inputs)

    def run_pretrained(
        self, model_class: Any, folder: str, adapter_name: str | None, examples: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Open a folder as `open_pretrained` does, and return the model's answers to the examples."""
        return answers_of(open_pretrained(model_class, folder, adapter_name), examples)

    def run_tokenizer(self, tokenizer_class: Any, folder: str, texts: Sequence[str]) -> dict[str, Any]:
        """Open the tokenizer in a folder, and return what it does with the texts."""
        return behaviour_of(tokenizer_class.from_pretrained(folder), texts)

    def open_processor(self, processor_class: Any, folder: str) -> None:
        """Open the processor, image processor or feature extractor in a folder."""
        processor_class.from_pretrained(folder)


def serve(libraries: Sequence[str]) -> None:
    """Answer each pickled `(method of Opener, arguments)` on standard input with `(result, error message)`.

    The `libraries` are imported first, while the parent process is still preparing the export.
    """
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get into the replies.
    gc.disable()  # Collections take a good part of the time of large imports.
    for library in libraries:
        with suppress(ImportError):  # The request that needs the library reports this.
            importlib.import_module(library)
    gc.freeze()
    gc.enable()
    opener = Opener()
    while True:
        request = pickle.load(sys.stdin.buffer)  # When the parent ends, the EOFError ends this process.
        try:
            method, arguments = pickle.loads(request)
            reply = pickle.dumps((getattr(opener, method)(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, f"{type(error).__name__}: {error}"))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1:])
