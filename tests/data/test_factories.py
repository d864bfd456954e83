"""A factory's model gives what its own library would."""

import pytest
import torch
import transformers
from torchvision import models

import lightning_extend as lx
from lightning_extend.data import ImageFolder, TextTable, torchvision_model, transformers_model
from tests import files, tiny


@pytest.mark.parametrize(("transform_input", "aux_logits"), [(True, False), (False, True)])
def test_googlenet_is_built_as_it_was_trained(transform_input, aux_logits):
    own = models.googlenet(num_classes=3, transform_input=transform_input, aux_logits=aux_logits, init_weights=False)
    x = torch.randn(4, 3, 32, 32)
    torch.optim.swa_utils.update_bn([x], own)  # Without real statistics, the input hardly reaches the output.
    torch.save(own.state_dict(), "own.pt")
    options = {"name": "googlenet", "state_dict": "own.pt", "num_classes": 3}
    with pytest.raises(lx.ExtendError, match="Set transform_input"):
        torchvision_model(**options)
    expected = tiny.run(own.eval(), x)
    assert torch.equal(tiny.run(torchvision_model(**options, transform_input=transform_input), x), expected)
    assert not torch.allclose(tiny.run(torchvision_model(**options, transform_input=not transform_input), x), expected)


def test_transform_input_is_refused_where_it_means_nothing():
    with pytest.raises(lx.ExtendError, match="Leave it out"):
        torchvision_model("resnet18", transform_input=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_image_checkpoint_in_half_precision_gains_a_class(dtype):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "a", 1: "b"})
    transformers.ResNetForImageClassification(config).to(dtype).save_pretrained("half")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("half")
    module = lx.AddClasses(transformers_model("half"), ["c"])
    tiny.trainer().fit(module, ImageFolder(files.write_folder("photos", {"a": 0, "b": 1, "c": 2}, 12)))

    own, x = transformers.AutoModelForImageClassification.from_pretrained("half"), torch.randn(4, 3, 16, 16)
    assert torch.equal(tiny.logits(tiny.run(module, x))[:, :2], tiny.run(own, x.to(own.dtype)).logits)


@pytest.mark.parametrize(("family", "tokens"), [("Bert", 20), ("Roberta", 18)])
def test_a_long_text_is_cut_to_the_positions_that_the_model_has(family, tokens):
    sizes = {"vocab_size": 64, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, max_position_embeddings=20)
    getattr(transformers, f"{family}ForSequenceClassification")(config).save_pretrained("model")
    files.bert_tokenizer().save_pretrained("words")
    model = transformers_model("model")
    batch = TextTable(tokenizer="words").tokenizer_for(model)(["w1 " * 50], truncation=True, return_tensors="pt")
    assert batch["input_ids"].shape == (1, tokens)
    assert tiny.run(model, dict(batch)).logits.isfinite().all()


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_no_class_joins_scores_that_share_no_softmax(problem):
    base = tiny.bert().eval()
    base.config.problem_type = problem
    with pytest.raises(lx.ExtendError, match=f"problem_type='{problem}'"):
        tiny.trainer().fit(lx.AddClasses(base, ["d"]), tiny.loader(*tiny.texts(40, 4)))


def test_a_pipeline_serves_exported_labels_through_a_sigmoid():
    x, y = tiny.texts(40, 4)
    module = lx.AddClasses(tiny.bert().eval(), ["d"], task="multilabel")
    tiny.trainer().fit(module, tiny.loader(x, torch.nn.functional.one_hot(y).float()))
    module.export(native=True).save_pretrained("native")
    tokenizer = files.bert_tokenizer()
    (served,) = transformers.pipeline("text-classification", "native", tokenizer=tokenizer, top_k=None)(["w15 w16"])
    expected = tiny.logits(tiny.run(module, dict(tokenizer(["w15 w16"], return_tensors="pt")))).sigmoid()
    assert sorted(label["score"] for label in served) == pytest.approx(sorted(expected[0].tolist()), abs=1e-4)
