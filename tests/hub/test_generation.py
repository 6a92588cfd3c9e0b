"""Generating text in validation, against transformers' own `generate` on each prompt alone."""

import html
import json
from pathlib import Path

import pytest
import torch
import torchmetrics

import labrig
from structure.generation_settings import generation_settings_moved
from tests.hub.families import END, WORDS, save_family
from tests.inference.support import labrig_, records
from tests.support import add_parts, rows, same, weights, write

pytestmark = pytest.mark.xdist_group("hub")

LENGTH = 4
MARKUP = "<script>alert(1)</script>"
GENERATING = {
    "structure.representer": {"class": "TextGenerator", "tokenizer": "^tokenizer", "max_new_tokens": LENGTH},
    "structure.visualizer": "SampleAnswers",
    "structure.measurer": "ExactMatch",
    "validation.visualize": True,
}
SAMPLES = """
    def samples():
        return torch.load("samples.pt")
"""


def answer_alone(model, prompt, **settings):
    """Return the tokens of transformers' answer, without the one that ends it."""
    tokens = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": LENGTH, "do_sample": False}
    row = model.generate(input_ids=tokens, **options, **settings)[0].tolist()
    row = row[1:] if model.config.is_encoder_decoder else row[len(prompt) :]
    return row[: row.index(END)] if END in row else row


def as_text(tokens):
    return " ".join(f"w{token}" for token in tokens if token)


class Quiz:
    """An experiment with seven prompts. The true answer of every third is the untrained model's own."""

    def __init__(self, family, collator="DataCollatorForSeq2Seq"):
        import transformers

        save_family(family)
        add_parts(SAMPLES)
        head = "AutoModelForSeq2SeqLM" if family in ("t5", "bart") else "AutoModelForCausalLM"
        self.model = getattr(transformers, head).from_pretrained("base")
        with torch.no_grad():  # With its small first weights, a model would give all prompts one answer.
            for weight in self.model.parameters():
                if weight.ndim == 2:
                    weight.normal_(std=0.1 if len(weight) == WORDS else 0.5)
            self.model.get_input_embeddings().weight[0] = 0  # T5 would repeat the token that it starts with.
        self.model.generation_config.forced_eos_token_id = None
        self.model.save_pretrained("base")
        self.prompts = [torch.randint(3, WORDS, (2 + index * 3 % 5,)).tolist() for index in range(7)]
        answers = [answer_alone(self.model, prompt) for prompt in self.prompts]
        truths = [[*answer[:2], 7, 7, 7] if index % 3 else answer for index, answer in enumerate(answers)]
        self.answers, self.truths = list(map(as_text, answers)), list(map(as_text, truths))
        assert len(set(self.answers)) > 2
        torch.save(list(map(self.sample, self.prompts, truths)), "samples.pt")
        collect_fn = {"class": f"transformers.{collator}"}
        collect_fn |= {"tokenizer": "^tokenizer"} if collator == "DataCollatorForSeq2Seq" else {}
        loader = {"dataset": {"class": "samples"}, "collect_fn": collect_fn, "batch_size": 3}
        folder = {"pretrained_model_name_or_path": "base"}
        tokenizer = {"name": "tokenizer", "class": "transformers.PreTrainedTokenizerFast.from_pretrained"}
        model = {"class": f"transformers.{head}.from_pretrained"} | folder
        scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0}}
        experiment = {
            "package": ["./parts.py"],
            "define": [tokenizer | folder],
            "structure": {"builder": {"model": model, "call": "keywords"}},
            "train": {"data_loader": loader, "scheduler": scheduler, "steps": 1},
            "validation": {"data_loaders": {"dev": loader}},
            "logger": {"writers": []},
        }
        write("quiz.json", json.dumps(experiment))

    def sample(self, prompt, truth):
        if self.model.config.is_encoder_decoder:
            return {"input_ids": prompt, "labels": [*truth, END]}
        return {"input_ids": [*prompt, *truth, END], "labels": [*[-100] * len(prompt), *truth, END]}

    def train(self, overrides=None):
        return labrig.load("quiz.json", GENERATING | (overrides or {})).train()


def predicted(run, *words):
    labrig_("predict", run, "--data", "dev", *words)
    return [record["answer"].strip() for record in records()]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
def test_the_answers_are_those_of_each_prompt_alone_at_any_batch_size(project, family):
    quiz = Quiz(family)
    result = quiz.train()
    assert result.scores == {"dev": {"exact_match": pytest.approx(3 / 7)}}
    assert predicted(result.folder, "-b", 1) == quiz.answers
    assert [record["reference"] for record in records()] == quiz.truths
    assert predicted(result.folder, "-b", 7, "structure.representer.batch_size=4") == quiz.answers


def test_samples_that_share_a_row_are_answered_apart(project):
    quiz = Quiz("llama", collator="DataCollatorWithFlattening")
    assert quiz.train().scores == {"dev": {"exact_match": pytest.approx(3 / 7)}}


def test_a_sampled_answer_depends_on_the_seed_and_not_on_the_batch(project):
    quiz = Quiz("llama")
    run = quiz.train({"structure.representer.temperature": 2.0}).folder
    answers = predicted(run, "-b", 1)
    assert answers == predicted(run, "-b", 5) != quiz.answers
    assert answers != predicted(run, "seed=1")


def test_an_encoder_decoder_answers_a_prompt_with_beams(project, capsys):
    quiz = Quiz("t5")
    run, prompt = quiz.train().folder, quiz.prompts[1]
    capsys.readouterr()
    labrig_("predict", run, "--prompt", as_text(prompt), "--num-beams", 3)
    assert capsys.readouterr().out.strip() == as_text(answer_alone(quiz.model, prompt, num_beams=3))


def test_torchmetrics_scores_the_generated_texts(project):
    quiz, functions = Quiz("llama"), torchmetrics.functional.text
    answers, truths = quiz.answers, quiz.truths
    references = [[truth] for truth in truths]
    expected = {
        "BLEUScore": functions.bleu_score(answers, references),
        "SacreBLEUScore": functions.sacre_bleu_score(answers, references),
        "CHRFScore": functions.chrf_score(answers, references),
        "TranslationEditRate": functions.translation_edit_rate(answers, references),
        "ExtendedEditDistance": functions.extended_edit_distance(answers, references),
        "EditDistance": functions.edit_distance(answers, truths),
        "CharErrorRate": functions.char_error_rate(answers, truths),
        "WordErrorRate": functions.word_error_rate(answers, truths),
        "MatchErrorRate": functions.match_error_rate(answers, truths),
        "WordInfoLost": functions.word_information_lost(answers, truths),
        "WordInfoPreserved": functions.word_information_preserved(answers, truths),
    }
    assert all(value > 0 for value in expected.values())
    metrics = {name.lower(): {"class": f"torchmetrics.text.{name}"} for name in [*expected, "SQuAD"]}
    measurer = {"class": "torchmetrics.MetricCollection", "metrics": metrics}
    scores = quiz.train({"structure.measurer": measurer}).scores["dev"]
    assert [scores[name.lower()] for name in expected] == pytest.approx(list(map(float, expected.values())))
    assert scores["exact_match"] == pytest.approx(300 / 7)


def test_generating_changes_no_bit_of_the_training(project):
    quiz = Quiz("gpt2")
    training = {"train.steps": 4, "train.scheduler.optimizer_args.lr": 0.01, "validation.interval": 1}
    training |= {"structure.builder.model.resid_pdrop": 0.3, "logger.log_interval": 1}
    plain = labrig.load("quiz.json", training).train().folder
    generating = quiz.train(training | {"structure.representer.temperature": 1.0}).folder
    assert same(weights(plain), weights(generating))
    assert rows(plain, "train") == rows(generating, "train")


def test_the_report_shows_a_few_answers_as_text(project):
    quiz = Quiz("llama")
    tokenizer, word = Path("base/tokenizer.json"), quiz.answers[0].split()[0]
    tokenizer.write_text(tokenizer.read_text().replace(f'"{word}":', f'"{MARKUP}":'))
    run = quiz.train({"structure.measurer": None, "validation.max_pictures": 2}).folder
    assert len(list(run.glob("visualize/step_1/*.txt"))) == 2
    report = (run / "report.html").read_text()
    assert html.escape(MARKUP) in report and MARKUP not in report
    assert all(as_text(prompt) in report.replace(html.escape(MARKUP), word) for prompt in quiz.prompts[:2])


def test_a_model_that_cannot_generate_is_refused_before_the_first_step(project):
    quiz = Quiz("llama")
    classifier = "transformers.AutoModelForTokenClassification.from_pretrained"
    model = {"class": classifier, "pretrained_model_name_or_path": "base", "num_labels": WORDS}
    with pytest.raises(labrig.InputError, match="generates text, which LlamaForTokenClassification is not"):
        quiz.train({"structure.builder.model": model})
    assert not list(Path("workspace").rglob("metrics.jsonl"))


def test_settings_in_the_models_config_hold_in_validation_and_in_the_export(project):
    import transformers

    quiz = Quiz("llama")
    add_parts(
        """
        def penalised():
            import transformers

            model = transformers.AutoModelForCausalLM.from_pretrained("base")
            model.config.repetition_penalty = 0.01
            return model
        """
    )
    result = quiz.train({"structure.builder.model": {"class": "penalised"}})
    assert result.module.config.repetition_penalty == 0.01  # The user's own code may read it.
    answers = [as_text(answer_alone(quiz.model, prompt, repetition_penalty=0.01)) for prompt in quiz.prompts]
    assert predicted(result.folder) == answers != quiz.answers
    with generation_settings_moved(result.module):  # An export is written in this context.
        result.module.save_pretrained("saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained("./saved")
    assert [as_text(answer_alone(saved, prompt)) for prompt in quiz.prompts] == answers


def test_settings_among_the_keys_of_from_pretrained_are_pointed_to_their_place(project):
    quiz, model = Quiz("llama"), "structure.builder.model"
    with pytest.raises(labrig.InputError, match=r"generation \(num_beams\) to .*`generation_config: "):
        quiz.train({f"{model}.num_beams": 2, f"{model}.pad_token_id": 0})
    advised = {"class": "transformers.GenerationConfig.from_pretrained", "pretrained_model_name": "base"}
    module = quiz.train({f"{model}.generation_config": advised | {"num_beams": 2}}).module
    assert (module.generation_config.num_beams, module.generation_config.eos_token_id) == (2, END)
