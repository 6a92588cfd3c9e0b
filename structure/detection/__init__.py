"""Text detection with DBNet (Liao et al., AAAI 2020)."""

COMPONENTS = {
    "model": {"model": ["SegDetectorModel"]},
    "decoder": {"decoder": ["SegDetector", "SegSpatialScaleDetector"], "unet": ["UNetDecoder"]},
    "loss": {"losses": ["L1BalanceCELoss", "BalanceBCELoss", "DiceLoss", "BCEDiceLoss"]},
    "representer": {"representer": ["SegDetectorRepresenter"]},
    "measurer": {"measurer": ["QuadMeasurer"]},
    "visualizer": {"visualizer": ["SegDetectorVisualizer"]},
}
