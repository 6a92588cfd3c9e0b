"""The ResNet-18 detector at 736 × 1280 on one core: eager PyTorch over its ONNX files, float32 and int8.

The weights are barely trained, which does not change the time. `export --int8` prints what a trained
model loses.
"""

from pathlib import Path

from benchmarks.detector import train_detector
from benchmarks.harness import LABRIG, in_rounds, on_one_core, report, scratch_project, seconds, timed
from benchmarks.predicting import IMAGE, forward_of
from experiment.tasks.detection.onnx_detector import OnnxFile
from experiment.tasks.detection.spec import Changes
from experiment.tasks.detection.torch_detector import open_with_torch


def dot_product_instructions() -> str:
    """int8's speed depends on them."""
    about = Path("/proc/cpuinfo")
    flags = set(about.read_text().split()) if about.exists() else set()
    return ", ".join(sorted(flags & {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"})) or "none found"


if __name__ == "__main__":
    on_one_core()
    print(f"instructions for int8: {dot_product_instructions()}")
    with scratch_project():
        checkpoint = str(train_detector().checkpoint)
        seconds(LABRIG, "export", checkpoint, "-o", "float32.onnx")
        seconds(LABRIG, "export", checkpoint, "-o", "int8.onnx", "--int8")
        forwards = {name: OnnxFile(Path(f"{name}.onnx")).maps for name in ("float32", "int8")}
        forwards["eager"] = forward_of(open_with_torch(checkpoint, Changes(), "cpu"))
        times = in_rounds({name: timed(lambda one=one: one(IMAGE)) for name, one in forwards.items()}, 5)
        for name, target in (("float32", ""), ("int8", "≥ 3")):
            label = f"eager over {name}, of {Path(f'{name}.onnx').stat().st_size / 1e6:.0f} MB"
            report(label, list(zip(times["eager"], times[name], strict=True)), target)
