"""Going on from prompts, with a model of bytes or a causal model of transformers'."""

import logging
import math
from typing import Any

import torch

from concern.errors import InputError
from concern.seeding import seed_globals
from experiment.inference.request import Request
from experiment.inference.trained import Trained
from experiment.workflows.predict import predicting
from structure.joined import users_module
from structure.language.generating import continued, printable

log = logging.getLogger("labrig")

LENGTH, TEMPERATURE = 200, 0.8


def continue_prompts(request: Request) -> None:
    arguments = request.arguments
    prompts = request.inputs + (arguments.prompt or [])
    length = LENGTH if arguments.length is None else arguments.length
    temperature = TEMPERATURE if arguments.temperature is None else arguments.temperature
    if not (prompts and all(prompts)):
        raise InputError("give a text to go on from, or name a loader with --data")
    if length < 1 or not 0 <= temperature < math.inf:
        raise InputError("--length must be at least 1, and --temperature at least 0")
    with predicting(request) as (trained, write), torch.no_grad():
        go_on = with_tokenizer if hasattr(users_module(trained.model), "generate") else with_bytes
        for index, prompt in enumerate(prompts):
            seed_globals(trained.config.seed, "prompt", index, device=trained.device)
            text = go_on(trained, prompt, length, temperature)
            if arguments.output:
                write({"prompt": prompt, "continuation": text})
            else:
                print(printable(prompt + text))


def with_bytes(trained: Trained, prompt: str, length: int, temperature: float) -> str:
    if not (context := getattr(trained.model, "context", None)):
        raise InputError("a prompt needs a ByteTransformer, or a model with transformers' `generate`")
    start = prompt.encode(errors="surrogateescape")
    if len(start) > context:
        log.warning(f"the model reads only the last {context} of the prompt's {len(start)} bytes")
    added = continued(trained.onnx or trained.model, start, context, length, temperature, trained.device)
    return added.decode(errors="replace")


def with_tokenizer(trained: Trained, prompt: str, length: int, temperature: float) -> str:
    if trained.onnx:
        raise InputError("transformers generates with the model itself; use its checkpoint, not an ONNX file")
    plans = (plan.arguments.get("tokenizer") for plan in trained.data_plans())
    if not (tokenizer := trained.build(next(filter(None, plans), None))):
        raise InputError("a prompt needs a tokenizer, but no part of the validation loader has a `tokenizer`")
    module: Any = users_module(trained.model)
    tokens = torch.tensor([tokenizer(prompt)["input_ids"]], device=trained.device)
    count = tokens.shape[1]
    room = (getattr(module.config, "max_position_embeddings", None) or count + length) - count
    if not count or room < 1:
        raise InputError(f"the prompt has {count} tokens, but the model takes 1 to {count + room - 1}")
    if room < length:
        log.warning(f"the model has room for only {room} more tokens")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    whole = module.generate(
        input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=min(length, room), **sampling
    )
    # Decoded alone, the added tokens would lose the space that comes before the first.
    before, after = (tokenizer.decode(one[0], skip_special_tokens=True) for one in (tokens, whole))
    return after[len(before) :]
