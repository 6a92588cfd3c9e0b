"""Language models over the bytes of UTF-8 text, and generating text with the models of transformers."""

COMPONENTS = {
    "model": {"model": ["ByteTransformer"]},
    "measurer": {"measurer": ["LanguageMeasurer"], "answers": ["ExactMatch"]},
    "representer": {"text_generator": ["TextGenerator"]},
    "visualizer": {"visualizer": ["LanguageVisualizer"], "answers": ["SampleAnswers"]},
}
