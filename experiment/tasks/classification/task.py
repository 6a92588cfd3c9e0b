"""Classification's part in `predict` and `export`. `--help` imports this file, so it stays light."""

from typing import TYPE_CHECKING, Any

from experiment.inference.tasks import Task

if TYPE_CHECKING:
    from experiment.inference.request import Request
    from experiment.inference.trained import Trained

DATASETS = {"ClassFolders", "IdxImages"}


class Classification(Task):
    title = "image classifiers"
    reads_inputs = True

    def claims(self, request: "Request") -> bool:
        return bool(request.classes & DATASETS)

    def predict(self, request: "Request") -> None:
        from experiment.tasks.classification.images import classify_files

        classify_files(request)

    def metadata(self, trained: "Trained") -> dict[str, Any]:
        from experiment.tasks.classification.images import describe

        return describe(trained)
