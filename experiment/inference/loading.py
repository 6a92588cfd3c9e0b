"""Finding the checkpoint that a command means."""

from pathlib import Path

from concern.errors import InputError
from concern.files import shown
from experiment.checkpoints.file import newest_first
from experiment.recipe import Recipe
from experiment.run.folder import is_run, model_folder
from experiment.run.info import read_info


def choose_checkpoint(recipe: Recipe, preferred: tuple[str, ...]) -> Path:
    """The one that `resume` names, or else the first of `preferred` that the chosen run has."""
    given = recipe.setting("evaluation", "resume") or recipe.setting("validation", "resume")
    if isinstance(given, Path) and not is_run(given):
        return given
    run = given if isinstance(given, Path) else recipe.chosen_run()
    if run is None:
        version = recipe.setting("version")
        wanted = "run" if version is None else f"version_{version}"
        is_debug = recipe.home.with_name(f"{recipe.home.name}_debug").is_dir()
        raise InputError(
            f"there is no checkpoint to score: {recipe.searched_home} holds no {wanted}; "
            + ("add --debug to score the debug run" if is_debug else "train first, or give --resume PATH")
        )
    if given in ("final", "best"):
        preferred = (given,)
    elif recipe.setting("train", "model_saver", "best_only"):
        preferred = ("best", "final")
    folder = model_folder(run, recipe.setting("train", "model_saver", "dir_path", default="model"))
    for name in preferred:
        if (folder / name).exists():
            return folder / name
    newest = next(iter(newest_first(folder)), None)
    advice = f"its newest is --resume {shown(newest)}" if newest else "it has no other either"
    status = read_info(run).get("status", "unknown")
    raise InputError(f"{shown(run)} (status: {status}) has no checkpoint `{preferred[0]}`; {advice}")
