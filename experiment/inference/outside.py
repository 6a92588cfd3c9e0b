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
    is_trainable = adapter.peft_type == "ADALORA"  # Otherwise its forward pass fails on a batch with labels.
    return peft.PeftModel.from_pretrained(base, folder, adapter_name, is_trainable).eval()


def answers_of(model: Any, examples: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Call a model with each example's arguments, and return the output tensors of each by name.

    An argument is under its keyword or its position. The results serve to compare an export with the trained
    model. A very large tensor is therefore reduced to evenly spaced values.
    """
    import torch

    for module in model.modules():
        # On some CPUs, a 4-bit layer of bitsandbytes would round its weights once more before it predicts.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    answers = []
    for example in examples:
        keywords = pickle.loads(pickle.dumps(example))  # The model gets a copy, which it may modify.
        positional = [keywords.pop(key) for key in list(keywords) if isinstance(key, int)]
        torch.manual_seed(0)  # Some models, such as masked autoencoders, draw random numbers in eval mode.
        with torch.no_grad():
            output = model(*positional, **keywords)
        if not isinstance(output, Mapping):
            output = dict(enumerate(output if isinstance(output, tuple | list) else [output]))
        tensors = {str(name): value for name, value in output.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            if tensor.numel() > MAX_COMPARED_VALUES:
                tensors[name] = tensor.flatten()[:: tensor.numel() // MAX_COMPARED_VALUES | 1].clone()
        answers.append(tensors)
    return answers


def behaviour_of(tokenizer: Any, texts: Sequence[str]) -> dict[str, Any]:
    """Return a tokenizer's token ids for `texts`, its vocabulary and its settings, for comparison."""
    return {
        "tokens": [list(tokenizer(text)["input_ids"]) for text in texts],
        "vocabulary": tokenizer.get_vocab(),
        "special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id),
        "padding side": tokenizer.padding_side,
        "chat template": tokenizer.chat_template,
    }


class Opener:
    """The operations that the checking subprocess offers: loading and running each kind of export.

    `open_onnx` and `open_program` keep the loaded model as `graph`, which `run` then calls.
    """

    def open_onnx(self, content: bytes, threads: int) -> None:
        """Load an ONNX model from its file's bytes. `run` then takes and returns NumPy arrays."""
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        self.graph = lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))

    def open_program(self, content: bytes, libraries: Sequence[str]) -> None:
        """Load a .pt2 file from its bytes, after importing the `libraries` with its custom operators."""
        import torch

        for library in libraries:
            importlib.import_module(library)
        module = torch.export.load(io.BytesIO(content)).module()
        self.graph = torch.no_grad()(lambda inputs: module(*inputs.values()))

    def run(self, inputs: dict[str, Any]) -> Any:
        """Return the outputs, for these named inputs, of the ONNX or .pt2 model that was loaded last."""
        return self.graph(inputs)

    def run_pretrained(
        self, model_class: Any, folder: str, adapter_name: str | None, examples: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Load the model in a `save_pretrained` folder, and return its output tensors for each example."""
        return answers_of(open_pretrained(model_class, folder, adapter_name), examples)

    def run_tokenizer(self, tokenizer_class: Any, folder: str, texts: Sequence[str]) -> dict[str, Any]:
        """Load a folder's tokenizer, and return its token ids for `texts`, its vocabulary and settings."""
        return behaviour_of(tokenizer_class.from_pretrained(folder), texts)

    def open_processor(self, processor_class: Any, folder: str) -> None:
        """Check that a folder's processor, image processor or feature extractor loads without an error."""
        processor_class.from_pretrained(folder)


def serve(libraries: Sequence[str]) -> None:
    """Run the checking subprocess's main loop, which answers the parent's requests until the parent ends.

    Each request on standard input is a pickled `(name of an Opener method, arguments)`, and each reply on
    standard output is a pickled `(result, error message)`. The `libraries` are imported first, while the
    parent process is still preparing the export.
    """
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect stdout to stderr, so that what a library prints cannot corrupt the replies.
    gc.disable()  # Garbage collection takes a good part of the time of large imports.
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
