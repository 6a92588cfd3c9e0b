"""Time the ResNet-18 detector at 736 × 1280 on one core: eager PyTorch against its float32 and int8 files.

The weights are barely trained, which does not change the time. `export --int8` prints what a trained
model loses.
"""

from pathlib import Path

from benchmarks.detector import train_detector
from benchmarks.harness import LABRIG, in_rounds, on_one_core, report, scratch_project, seconds, timed
from benchmarks.predicting import IMAGE, onnx_forward, torch_forward


def dot_product_instructions() -> str:
    """Return the names of the processor's instructions for 8-bit dot products, which decide int8's speed."""
    cpu_info = Path("/proc/cpuinfo")
    flags = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    return ", ".join(sorted(flags & {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"})) or "none found"


if __name__ == "__main__":
    on_one_core()
    print(f"instructions for int8: {dot_product_instructions()}")
    with scratch_project():
        checkpoint = str(train_detector().checkpoint)
        seconds(LABRIG, "export", checkpoint, "-o", "float32.onnx")
        seconds(LABRIG, "export", checkpoint, "-o", "int8.onnx", "--int8")
        forwards = {name: onnx_forward(f"{name}.onnx") for name in ("float32", "int8")}
        forwards["eager"] = torch_forward(checkpoint)
        times = in_rounds(
            {name: timed(lambda forward=forward: forward(IMAGE)) for name, forward in forwards.items()}, 5
        )
        for name, target in (("float32", ""), ("int8", "≥ 3")):
            label = f"eager over {name}, of {Path(f'{name}.onnx').stat().st_size / 1e6:.0f} MB"
            report(label, list(zip(times["eager"], times[name], strict=True)), target)
