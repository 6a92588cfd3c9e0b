"""Which of a model's modules are in training mode, and which of its parameters are trained."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakSet

from torch import nn

from concern.errors import InputError
from experiment.model.parameters import matching_names, outermost_matches, users_name

log = logging.getLogger("labrig")

# The modules that `switch_to_eval_mode` took out of training mode. That was not the user's choice, so it is
# undone if the same model is trained again.
SWITCHED_TO_EVAL: WeakSet[nn.Module] = WeakSet()
# The modules that arrived in eval mode, and that `prepare_for_training` put in training mode.
SWITCHED_TO_TRAINING: WeakSet[nn.Module] = WeakSet()


def switch_to_eval_mode(model: nn.Module) -> nn.Module:
    """Switch the model to eval mode and return it, before it is handed to the user.

    The switched modules are remembered, so that `prepare_for_training` can undo this if the same model is
    trained again.
    """
    SWITCHED_TO_EVAL.update(module for module in model.modules() if module.training)
    return model.eval()


def prepare_for_training(model: nn.Module, frozen: Sequence[str]) -> list[nn.Module]:
    """Freeze the parts that match the `frozen` patterns, and put the model in training mode.

    Two kinds of module stay in eval mode: frozen layers with running statistics, and modules that were
    deliberately built in eval mode (see `modules_meant_for_eval_mode`). Return the modules that are in eval
    mode only because they are frozen, so that unfreezing can switch them later.
    """
    for module in model.modules():
        if module in SWITCHED_TO_EVAL:
            module.training = True
            SWITCHED_TO_EVAL.remove(module)
    eval_modules = freeze(model, frozen)
    built_in_eval_mode = list(modules_meant_for_eval_mode(model))
    for module in built_in_eval_mode:
        eval_modules += [submodule for submodule in module.modules() if not submodule.training]
    arrived_in_eval_mode = [module for module in model.modules() if not module.training]
    model.train()  # A model may override this, to keep parts of it in eval mode.
    # A single norm layer that was built in eval mode stays in eval mode even when it is unfrozen.
    always_in_eval_mode = set(filter(keeps_statistics, built_in_eval_mode))
    frozen_modules = [
        module for module in eval_modules if module.training and module not in always_in_eval_mode
    ]
    for module in eval_modules:
        module.training = False
    SWITCHED_TO_TRAINING.update(module for module in arrived_in_eval_mode if module.training)
    return frozen_modules


def set_declared_modes(model: nn.Module, modes: Mapping[str, str], frozen_modules: list[nn.Module]) -> None:
    """Put the modules that `train.modes` names in "train" or "eval" mode, and everything inside them.

    `frozen_modules` are in eval mode only because they are frozen. Their statistics stay frozen with "train",
    and with "eval" they are removed from that list, so that unfreezing does not switch them.
    """
    for pattern, mode in modes.items():
        modules = {
            inner for module in outermost_matches(model, [pattern], "modes") for inner in module.modules()
        }
        if mode == "train":
            modules -= {module for module in frozen_modules if keeps_statistics(module)}
        frozen_modules[:] = [module for module in frozen_modules if module not in modules]
        for module in modules:
            module.training = mode == "train"


class FrozenPart:
    """The frozen parameters and modules that one pattern of `train.unfreeze` names.

    Args:
        frozen_modules: The modules that are in eval mode only because they are frozen.
    """

    def __init__(self, model: nn.Module, pattern: str, frozen_modules: list[nn.Module]) -> None:
        """Collect the frozen parameters and modules that `pattern`, a key of `train.unfreeze`, matches.

        `frozen_modules` are in eval mode only because they are frozen. Raise InputError if nothing frozen
        matches.
        """
        parameters = dict(model.named_parameters(remove_duplicate=False))
        modules = {
            users_name(model, name): module for name, module in model.named_modules(remove_duplicate=False)
        }
        names = matching_names(pattern, [*parameters, *filter(None, modules)], "unfreeze")
        self.parameters = {
            parameter
            for parameter in (parameters[name] for name in names if name in parameters)
            if not parameter.requires_grad and (parameter.is_floating_point() or parameter.is_complex())
        }
        named_modules = {modules[name] for name in names if name in modules}
        self.modules = [
            module
            for module in frozen_modules
            if module in named_modules or not self.parameters.isdisjoint(module.parameters())
        ]
        if not (self.parameters or self.modules):
            raise InputError(
                f"`unfreeze`: nothing of `{pattern}` is frozen; list it under `train.frozen` too"
            )

    def unfreeze(self) -> None:
        """Let the part's parameters be trained, and switch its modules to training mode."""
        for parameter in self.parameters:
            parameter.requires_grad_(True)
        for module in self.modules:
            module.training = True


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Freeze the parameters that match the patterns, and return the layers that must be put in eval mode.

    Those are the layers with running statistics, such as BatchNorm, that match a pattern or whose parameters
    are now all frozen. In training mode, their statistics would keep changing.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    layers = {
        users_name(model, name): module
        for name, module in model.named_modules(remove_duplicate=False)
        if keeps_statistics(module)
    }
    names = {
        name for pattern in patterns for name in matching_names(pattern, [*parameters, *layers], "frozen")
    }
    frozen_parameters = {parameters[name] for name in names if name in parameters}
    for parameter in frozen_parameters:
        parameter.requires_grad_(False)
    frozen_layers = []
    for name, layer in layers.items():
        layer_parameters = set(layer.parameters())
        if name in names or (layer_parameters and layer_parameters <= frozen_parameters):
            frozen_layers.append(layer)
    return frozen_layers


def keeps_statistics(module: nn.Module) -> bool:
    """Return whether training mode may update the module's buffers.

    That is true of torch's norm layers with running statistics, and is assumed of any other module that has
    buffers and no children.
    """
    if getattr(module, "track_running_stats", False):
        return True
    return next(module.children(), None) is None and next(module.buffers(), None) is not None


def modules_meant_for_eval_mode(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that were built in eval mode and should stay in it during training.

    Of the outermost modules in eval mode, these are the ones that have no trainable parameter or are a single
    norm layer. Any other may be in eval mode only because a model hub returns it that way. It will be
    switched to training mode, which is logged here unless it is the whole model.
    """
    for name, module in outermost_in_eval_mode(model):
        if keeps_statistics(module) or not any(parameter.requires_grad for parameter in module.parameters()):
            yield module
        elif len(list(module.parameters())) < len(list(model.parameters())):  # It is not the whole model.
            log.info(
                f"`{users_name(model, name)}` was built in eval mode but has parameters to train, so it is "
                "switched to training mode, unless `train.modes` names it"
            )


def outermost_in_eval_mode(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield `(name, module)` for each module in eval mode that is not inside another one in eval mode."""
    if not module.training:
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from outermost_in_eval_mode(child, f"{name}.{child_name}" if name else child_name)


class ChangedModes:
    """The parameters that were frozen or unfrozen during the run, and the modules that changed their mode.

    A hook may do either, so checkpoints hold these changes.
    """

    def __init__(self, model: nn.Module) -> None:
        """Record which parameters are frozen and which modules are in eval mode, to detect later changes."""
        self.model = model
        self.at_start = self.modes()

    def modes(self) -> dict[str, dict[str, bool]]:
        """Return each parameter's `requires_grad` and each module's `training`, by name."""
        return {
            "requires_grad": {
                name: parameter.requires_grad for name, parameter in self.model.named_parameters()
            },
            "training": {name: module.training for name, module in self.model.named_modules()},
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        """Return the `requires_grad` and `training` flags that have changed since the start of the run."""
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self.at_start[kind].get(name)}
            for kind, flags in self.modes().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, self.at_start["requires_grad"][name]))
        for name, module in self.model.named_modules():
            module.training = state["training"].get(name, module.training)
