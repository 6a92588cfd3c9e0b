# This replaces a recipe's backbone with timm's ConvNeXt-T (Apache-2.0), and needs `pip install timm`.
# Import it after a benchmark's recipe, as in: import: [icdar2015, models/convnext]
structure:
  builder:
    model:
      backbone:
        class: TimmBackbone
        model_name: convnext_tiny.in12k_ft_in1k
        norm: true
        drop_path_rate: 0.2
      decoder: {in_channels: [96, 192, 384, 768]}
