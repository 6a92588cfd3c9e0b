import signal
import sys
from argparse import Namespace
from dataclasses import replace

from concern.files import shown
from concern.tables import score_table
from experiment.config import ExperimentConfig
from experiment.distributed.ranks import current_rank, is_under_torchrun
from experiment.run.folder import VERSION
from experiment.tuning.trial import take_ticket, train_trial
from experiment.workflows.evaluate import evaluate
from experiment.workflows.result import Result
from experiment.workflows.train import train
from labrig import flags
from labrig.commands.shared import command_line, load_config, print_config, start_processes


def run(arguments: Namespace) -> int:
    # Without training, --resume names the checkpoint to sample from.
    to_sample = [
        replace(flag, paths="evaluation.resume") if flag.key == "resume" else flag for flag in flags.TRAIN
    ]
    if arguments.sample and arguments.resume == "auto":
        arguments.resume = None
    config = load_config(arguments, to_sample if arguments.sample else flags.TRAIN)
    if print_config(config, arguments):
        return 0
    loader = config.settings.train.data_loader
    most = loader.batch_size if loader.has_fixed_batch_size else None
    if arguments.sample:
        most = 1
    if (status := start_processes(config, arguments, most)) is not None:
        return status
    if arguments.sample:
        result = evaluate(config, sample=True)
    elif ticket := take_ticket():  # its search tells how it ended
        return exit_status(train_trial(config, arguments.started, ticket))
    else:
        result = train(config, arguments.started)
    if current_rank().rank:
        return 0
    if result.status == "stopped":
        print(f"To resume: {resume_command(config, result)}")
    else:
        print(summary(config, result))
    return exit_status(result)


def exit_status(result: Result) -> int:
    """Of several processes, only the main one tells of a signal."""
    by_signal = signal.Signals.__members__.get(str(result.stopped_by))
    return 128 + by_signal if by_signal and result.status == "stopped" and not current_rank().rank else 0


def resume_command(config: ExperimentConfig, result: Result) -> str:
    words = sys.argv[1:] if sys.argv[0].endswith("train.py") else sys.argv[2:]
    if result.folder:
        version = VERSION.fullmatch(result.folder.name)
        if version and result.folder.parent == config.searched_home:
            ending = ["--resume", "auto", "--version", version[1]]
        else:  # its number would find another run
            ending = ["--resume", shown(result.folder)]
        if is_under_torchrun():
            return f"start torchrun again, with {' '.join(ending)}"
        if words[-len(ending) :] != ending:
            words += ending
    return command_line("train", *words)


def summary(config: ExperimentConfig, result: Result) -> str:
    parts = [score_table(result.scores)] if result.scores else []
    if result.evaluation:
        parts.append(f"Evaluation:\n{score_table(result.evaluation)}")
    places = {"Pictures": result.pictures, "Checkpoint": result.checkpoint, "Run folder": result.folder}
    if result.folder and (result.folder / "report.html").exists():
        places["Report"] = result.folder / "report.html"
    lines = [f"{label + ':':12}{shown(place)}" for label, place in places.items() if place]
    if result.folder and (result.scores or result.evaluation):
        extra = ["--visualize"] if config.settings.structure.visualizer else []
        lines.append(f"{'Next, try:':12}{command_line('eval', shown(result.folder), *extra)}")
    return "\n" + "\n\n".join([*parts, "\n".join(lines) or "Every stage ran. Nothing was saved."])
