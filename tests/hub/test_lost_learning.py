"""Pretrained models that would start their training without what they have learnt."""

import pytest
import torch

from concern.errors import InputError
from tests.hub.test_fine_tuning import save_gpt
from tests.hub.test_silent_parts import TEXTS, train
from tests.support import weights

pytestmark = pytest.mark.xdist_group("hub")


def from_pretrained(kind, folder, **arguments):
    return {"class": f"{kind}.from_pretrained", "pretrained_model_name_or_path": folder, **arguments}


def test_an_adapter_whose_keys_have_another_prefix_is_not_taken_for_a_new_one(project):
    import peft
    import transformers
    from safetensors.torch import load_file, save_file

    save_gpt()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("gpt"), config).save_pretrained(
        "saved"
    )
    ids = torch.tensor(TEXTS[0])
    loader = {"dataset": [{"input_ids": ids, "labels": ids}] * 2}
    base = from_pretrained("transformers.AutoModelForCausalLM", "gpt")
    model = {
        "class": "peft.PeftModel.from_pretrained",
        "model": base,
        "model_id": "saved",
        "is_trainable": True,
    }
    assert train(model, loader).status == "finished"
    file = "saved/adapter_model.safetensors"
    save_file({f"module.{name}": value.clone() for name, value in load_file(file).items()}, file)
    with pytest.raises(InputError, match=r"its file has `module\.base_model.*rename the file's keys"):
        train(model, loader)


def test_a_pretrained_tagger_keeps_what_it_knows_of_classes_in_another_order(project):
    import datasets
    import transformers

    config = transformers.BertConfig(
        vocab_size=10, hidden_size=12, num_hidden_layers=1, intermediate_size=4, id2label={0: "O", 1: "NAME"}
    )
    transformers.BertForTokenClassification(config).save_pretrained("tagger")

    def loader(names):
        rows = datasets.Dataset.from_dict({"input_ids": [[5, 6]] * 2, "labels": [[0, 1]] * 2})
        tags = datasets.List(datasets.ClassLabel(names=names))
        return {"dataset": {"class": lambda: rows.cast_column("labels", tags).with_format("torch")}}

    model = from_pretrained("transformers.AutoModelForTokenClassification", "tagger")
    published = transformers.BertForTokenClassification.from_pretrained("tagger").classifier.weight
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 1e-9}}
    settings = {"data_loader": loader(["name", "o"]), "steps": 1, "scheduler": scheduler}
    tuned = train(model, None, train=settings).module
    torch.testing.assert_close(tuned.classifier.weight, published.flip(0))
    assert tuned.config.id2label == {0: "name", 1: "o"}
    frozen = settings | {"frozen": ["classifier"], "model_saver": {"trainable_only": True}}
    saved = weights(train(model, None, train=frozen).folder)
    assert torch.equal(saved["classifier.weight"], published.flip(0))
    lora = {"class": "peft.LoraConfig", "task_type": "TOKEN_CLS", "r": 4}
    adapted = {"class": "peft.get_peft_model", "model": model, "peft_config": lora}
    torch.testing.assert_close(
        train(adapted, None, train=settings).module.classifier.weight, published.flip(0)
    )

    class Tagger(transformers.BertForTokenClassification):
        pass

    with pytest.raises(InputError, match="its classes as O, NAME, but the training data as name, o"):
        train(Tagger.from_pretrained("tagger"), loader(["name", "o"]))
    for names in (["o", "name"], ["verb", "O"]):
        assert train(model, loader(names)).status == "finished"
    assert train(model | {"id2label": {0: "name", 1: "o"}}, loader(["name", "o"])).status == "finished"
