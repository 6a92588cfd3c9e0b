"""Which of a model's modules are in training mode, and which of its parameters are trained."""

import logging
from collections.abc import Iterator, Sequence
from weakref import WeakSet

from torch import nn

from concern.errors import InputError
from experiment.model.parameters import matching, users_name

log = logging.getLogger("labrig")

# The modules that `hand_back` took out of training mode. That was not the user's choice, so it is undone
# if the same model is trained again.
HANDED_BACK: WeakSet[nn.Module] = WeakSet()


def hand_back(model: nn.Module) -> nn.Module:
    """The model in eval mode, as a result gives it."""
    HANDED_BACK.update(module for module in model.modules() if module.training)
    return model.eval()


def prepare_for_training(model: nn.Module, frozen: Sequence[str]) -> list[nn.Module]:
    """Freeze what the patterns name, and switch to training mode all that is not meant to stay out of it.

    Returns the modules that are left in eval mode only because they are frozen.
    """
    for module in model.modules():
        if module in HANDED_BACK:
            module.training = True
            HANDED_BACK.remove(module)
    held = freeze(model, frozen)
    chosen = list(chosen_eval_modules(model))
    held += [inner for module in chosen for inner in module.modules() if not inner.training]
    model.train()  # a model may override this, to keep parts of it in eval mode
    for_good = set(filter(keeps_statistics, chosen))
    while_frozen = [module for module in held if module.training and module not in for_good]
    for module in held:
        module.training = False
    return while_frozen


class FrozenPart:
    """What a pattern names of the frozen parameters, and of the modules that are `held` in eval mode."""

    def __init__(self, model: nn.Module, pattern: str, held: list[nn.Module]) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        modules = {users_name(model, name): one for name, one in model.named_modules(remove_duplicate=False)}
        names = matching(pattern, [*parameters, *filter(None, modules)], "unfreeze")
        self.parameters = {
            one
            for name in names
            if (one := parameters.get(name)) is not None
            and not one.requires_grad
            and (one.is_floating_point() or one.is_complex())
        }
        named = {modules[name] for name in names if name in modules}
        self.modules = [
            one for one in held if one in named or not self.parameters.isdisjoint(one.parameters())
        ]
        if not (self.parameters or self.modules):
            raise InputError(
                f"`unfreeze`: nothing of `{pattern}` is frozen; list it under `train.frozen` too"
            )

    def unfreeze(self) -> None:
        for parameter in self.parameters:
            parameter.requires_grad_(True)
        for module in self.modules:
            module.training = True


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Stop training these parameters. Returns the layers among them whose statistics must stay too."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    layers = {
        users_name(model, name): module
        for name, module in model.named_modules(remove_duplicate=False)
        if keeps_statistics(module)
    }
    names = {name for pattern in patterns for name in matching(pattern, [*parameters, *layers], "frozen")}
    frozen = {parameters[name] for name in names if name in parameters}
    for parameter in frozen:
        parameter.requires_grad_(False)
    return [
        layer
        for name, layer in layers.items()
        if name in names or ((own := set(layer.parameters())) and own <= frozen)
    ]


def keeps_statistics(module: nn.Module) -> bool:
    """A norm layer of torch's, or any other single layer with buffers, which training mode may update."""
    if getattr(module, "track_running_stats", False):
        return True
    return next(module.children(), None) is None and next(module.buffers(), None) is not None


def chosen_eval_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules in eval mode that have nothing to train, or are a single norm layer.

    Any other may be in eval mode only because a hub delivers it so.
    """
    for name, module in outermost_in_eval_mode(model):
        if keeps_statistics(module) or not any(parameter.requires_grad for parameter in module.parameters()):
            yield module
        elif len(list(module.parameters())) < len(list(model.parameters())):  # it is only a part
            log.info(
                f"`{users_name(model, name)}` was built in eval mode but has parameters to train, so it is "
                "switched to training mode; to keep it as it is, list it under `train.frozen`"
            )


def outermost_in_eval_mode(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if not module.training:
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from outermost_in_eval_mode(child, f"{name}.{child_name}" if name else child_name)


class ChangedModes:
    """What was frozen, unfrozen or switched to another mode during the run, as by a hook."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.at_start = self.modes()

    def modes(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: one.requires_grad for name, one in self.model.named_parameters()},
            "training": {name: one.training for name, one in self.model.named_modules()},
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self.at_start[kind].get(name)}
            for kind, flags in self.modes().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, self.at_start["requires_grad"][name]))
        for name, module in self.model.named_modules():
            module.training = state["training"].get(name, module.training)
