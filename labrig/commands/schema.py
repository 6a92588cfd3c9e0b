"""`labrig schema`: write the JSON Schema of experiment files, for completion in editors."""

import json
from argparse import Namespace
from pathlib import Path

from concern.config.schema import SchemaWriter
from concern.errors import InputError
from concern.files import is_device, write_text
from concern.stdio import print_result
from experiment.experiment import Experiment
from labrig.commands.shared import registry_for


def run(arguments: Namespace) -> int:
    """Write the schema to the file that --output names, or else to standard output."""
    text = json.dumps(SchemaWriter(registry_for(arguments.config)).write(Experiment), indent=1) + "\n"
    if arguments.output is None:
        print_result(text, end="")
        return 0
    file = Path(arguments.output).expanduser()
    try:
        write_text(file if is_device(file) else file.resolve(), text)
    except OSError as error:
        raise InputError(f"cannot write {arguments.output}: {error.strerror}") from None
    print(f"Wrote {arguments.output}. Start an experiment with:")
    print(f"# yaml-language-server: $schema={arguments.output}")
    return 0
