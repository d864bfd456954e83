"""The data modules and model factories, through real modules."""

import pickle
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import lightning_extend as lx
from lightning_extend.data import ImageFolder, TextTable, timm_model, torchvision_model, transformers_model
from tests import files, tiny

OLD = ["NEGATIVE", "POSITIVE"]
PLAIN = {"image_size": 4, "mean": [0, 0, 0], "std": [1, 1, 1]}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return transformers_model(files.save_text_model(tmp_path_factory.mktemp("bert"), OLD))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return timm_model(files.save_image_model(tmp_path_factory.mktemp("resnet"), ["daisy", "hip, rose hip"]))


def flat(classes=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, classes))


def as_spawned(loader):
    """The loader as a spawned worker gets it."""
    return pickle.loads(pickle.dumps(loader))


def labels(data, module, split="train"):
    data.attach(module)
    batches = data.loader(data.examples(split))
    return {i: label for batch in batches for i, label in zip(batch["id"], batch["labels"].tolist(), strict=True)}


def test_tables_join_by_name_id_and_source(bert):
    files.write_table("a.csv", [("w1", "positive"), ("w2", " Negative"), ("w3", "Query")])
    files.write_table("b.csv", [("w4", 1), ("w5", "bad")])
    files.write_table("c.csv", [("w6", 0)])
    sources = ["a.csv", "b.csv", {"path": "c.csv", "label": "query"}]
    data = TextTable(sources, label_map={"bad": "negative"}, val_fraction=0)
    expected = {"a.csv:2": 1, "a.csv:3": 0, "a.csv:4": 2, "b.csv:2": 1, "b.csv:3": 0, "c.csv:2": 2}
    assert labels(data, lx.AddClasses(bert, ["query"])) == expected


def test_texts_are_tokenized_as_the_base_does_and_cut_to_its_length(bert):
    data = TextTable(predict=files.write_table("a.csv", [("w1 w2",), ("w3 " * 600,)], ["text"]))
    data.attach(bert)
    batch = next(iter(as_spawned(data.predict_dataloader())))
    assert batch["input_ids"].shape == (2, 512)
    assert batch["input_ids"][0, :5].tolist() == [2, 6, 7, 3, 0]


@pytest.mark.parametrize(("max_length", "kept", "messages"), [(20, 20, 0), (900, 512, 1)])
def test_a_length_that_the_model_cannot_take_is_reported_once(bert, caplog, max_length, kept, messages):
    data = TextTable(predict=files.write_table("a.csv", [("w3 " * 600,)], ["text"]), max_length=max_length)
    data.attach(bert)
    data.attach(bert)
    assert next(iter(data.predict_dataloader()))["input_ids"].shape == (1, kept)
    assert caplog.text.count("at most 512 tokens") == messages


def test_options_that_would_be_ignored_are_refused(bert):
    with pytest.raises(lx.ExtendError, match="max_length=0"):
        TextTable(max_length=0)
    with pytest.raises(lx.ExtendError, match="Give image_size, mean and std together"):
        ImageFolder(image_size=0)
    data = TextTable(files.write_table("a.csv", [("w1", "a")]), label_map={"a": "positive", "A": "negative"})
    with pytest.raises(lx.ExtendError, match="reads 'A' as both 'positive' and 'negative'"):
        labels(data, bert)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([("w1", "query"), ("w2", "postive"), ("w3", "7")], {}, r"(?s)line 3: 'postive' .*line 4: the label 7 is out"),
        ([("w1", "")], {}, "line 2: the label is empty"),
        ([("", "query")], {}, "line 2: 'text' is empty"),
        ([("w1", "query")], {"val": "a.csv"}, "in both train and val"),
        ([("w1", "query"), ("w1", "query")], {"id_column": "text"}, "'w1' twice"),
        ([("w1", "query")], {"old_traffic": "gone.csv"}, "no table at 'gone.csv'"),
    ],
)
def test_bad_rows_stop_the_fit(bert, rows, options, message):
    data = TextTable(files.write_table("a.csv", rows), **options)
    with pytest.raises(lx.ExtendError, match=message):
        tiny.trainer().fit(lx.AddClasses(bert, ["query"]), data)


def test_corrections_replace_labels_and_notice_a_changed_file(bert):
    rows, module = [("w1", "positive"), ("w2", "negative"), ("w3", "negative")], lx.AddClasses(bert, ["query"])
    data = TextTable(files.write_table("a.csv", rows), val_fraction=0)
    checksum = data.rows("train")[1].checksum
    Path("fix.csv").write_text(f"id;corrected_label;checksum\na.csv:3;Query;{checksum}\na.csv:4;;\n")

    def corrected():
        return list(labels(TextTable("a.csv", corrections="fix.csv", val_fraction=0), module).values())

    assert corrected() == [1, 2, 0]
    files.write_table("a.csv", rows[1:])
    with pytest.raises(lx.ExtendError, match="'fix.csv', line 2.*has changed"):
        corrected()
    files.write_table("a.csv", rows[:1])
    with pytest.raises(lx.ExtendError, match="no row has the id 'a.csv:3'"):
        corrected()


def test_new_examples_and_old_traffic_are_enough_to_fit(bert):
    files.write_table("new.csv", [(text, "query") for text in files.sentences(2, 30)])
    files.write_table("old.csv", [(text,) for text, _ in files.text_rows(OLD, 30)], ["text"])
    module, data = lx.AddClasses(bert, ["query"]), TextTable("new.csv", old_traffic="old.csv", val_fraction=0)
    tiny.trainer().fit(module, data)
    old, new = (
        torch.cat([module(batch).argmax(1) for batch in loader])
        for loader in (data.old_traffic_dataloader(), data.train_dataloader())
    )
    assert (new == 2).float().mean() > 0.8 and (old == 2).float().mean() < 0.2


@pytest.mark.parametrize(
    ("outputs", "task", "column", "cell", "target"),
    [
        (["dvd", "kitchen"], "multiclass", "label", "Kitchen", 1),
        (3, "multiclass", "label", "2", 2),
        (1, "regression", "stars", "4.5", [4.5]),
        (1, "binary", "spam", "yes", [1]),
        (["a", "b", "c"], "multilabel", "tags", "c|a", [1, 0, 1]),
    ],
)
def test_targets_of_a_new_output(bert, outputs, task, column, cell, target):
    data = TextTable(files.write_table("a.csv", [("w1", cell)], ["text", column]), label_column=column)
    assert labels(data, lx.AddOutput(bert, outputs, task)) == {"a.csv:2": target}


def test_folders_join_by_name_with_the_bases_own_preprocessing(resnet):
    import timm

    files.write_folder("f", {"Rose hip": 1, "aster": 2, "daisy": 0}, 1)
    data = ImageFolder("f", val_fraction=0)
    expected = {"f/Rose hip/0.png": 1, "f/aster/0.png": 2, "f/daisy/0.png": 0}
    assert labels(data, lx.AddClasses(resnet, ["aster"])) == expected
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=resnet))
    batch = next(iter(as_spawned(data.loader(data.examples("train")))))
    assert torch.equal(batch["pixel_values"][0], transform(Image.open("f/Rose hip/0.png")))


def test_a_table_of_images_and_a_base_with_no_names():
    files.write_folder("f", {"x": 0}, 2)
    files.write_table("f/list.csv", [("x\\0.png", 1), ("x/1.png", "new")], ["path", "label"])
    data = ImageFolder("f/list.csv", **PLAIN)
    assert labels(data, lx.AddClasses(flat(), ["new"])) == {"f/list.csv:2": 1, "f/list.csv:3": 2}
    colour = next(iter(as_spawned(data.train_dataloader())))["pixel_values"].mean((0, 2, 3))
    assert torch.allclose(colour, torch.tensor(files.COLOURS[0]) / 255, atol=0.02)


def test_bad_folders_stop_the_fit(resnet):
    def fit(root, base=resnet):
        tiny.trainer().fit(lx.AddClasses(base, ["aster"]), ImageFolder(root))

    with pytest.raises(lx.ExtendError, match="'ids/0'.*another source's id"):
        fit(files.write_folder("ids", {"0": 0, "aster": 2}, 1))
    with pytest.raises(lx.ExtendError, match="in no class's subfolder"):
        fit("ids/aster")
    with pytest.raises(lx.ExtendError, match="image_size"):
        fit("ids", flat())
    for name in ("a.jpg", "b.heic"):
        Path("ids/aster", name).write_bytes(b"not an image")
    with pytest.raises(lx.ExtendError, match=r"(?s)ids/aster/a.jpg.*ids/aster/b.heic"):
        fit("ids")


def test_transformers_and_torchvision_images_are_prepared_their_own_way():
    import torchvision
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=16)).save_pretrained("vit")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained("vit")
    torch.save(torchvision.models.squeezenet1_1(num_classes=2).state_dict(), "own.pt")
    data, image = ImageFolder(predict=files.write_folder("f", {"x": 0}, 1)), files.photo(0)

    def pixels(base):
        data.attach(base)
        return next(iter(as_spawned(data.predict_dataloader())))["pixel_values"][0]

    assert torch.equal(pixels(transformers_model("vit")), processor(image, return_tensors="pt")["pixel_values"][0])
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert torch.equal(pixels(torchvision_model("squeezenet1_1", state_dict="own.pt", num_classes=2)), published(image))


def test_factories_refuse_what_would_be_untrained(bert):
    bert.save_pretrained("headless", state_dict={k: x for k, x in bert.state_dict().items() if "classifier" not in k})
    bert.save_pretrained("wordless")
    Path("cut.safetensors").write_bytes(b"123")
    for build, message in [
        (lambda: transformers_model("headless"), "no weights for 'classifier.bias'"),
        (lambda: TextTable().attach(transformers_model("wordless")), "tokenizer"),
        (lambda: timm_model("test_resnet", num_classes=3), "untrained"),
        (lambda: timm_model("test_resnet", "cut.safetensors"), "cut.safetensors"),
        (lambda: torchvision_model("resnet_18"), "'resnet18'"),
    ]:
        with pytest.raises(lx.ExtendError, match=message):
            build()
