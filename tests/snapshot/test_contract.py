"""Each private name of Lightning that the package uses is there, and is the kind of thing that it is taken for."""

import ast
import importlib
import operator
import pathlib
import re

import pytest

import snapshot
from snapshot._lightning import contract
from snapshot._lightning.moments import moment_of
from tests.kit import QUIET, Classifier, make_trainer, no_steps

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")
PACKAGE = pathlib.Path(contract.__file__).parent


def pairs(table):
    return [(path, name) for path, names in table.items() for name in names.split()]


@pytest.fixture(scope="module")
def trainers():
    return [importlib.import_module(namespace).Trainer(**QUIET) for namespace in NAMESPACES]


@pytest.mark.parametrize(("path", "name"), pairs(contract.IN_MODULES))
def test_a_name_in_a_module(path, name):
    for namespace in NAMESPACES:
        assert name in dir(importlib.import_module(f"{namespace}.{path}"))


@pytest.mark.parametrize(("path", "name"), pairs(contract.ON_TRAINER))
def test_a_name_on_a_trainer(trainers, path, name):
    for trainer in trainers:
        assert name in dir(operator.attrgetter(path)(trainer) if path else trainer)


@pytest.mark.parametrize(("path", "name"), pairs(contract.ON_INSTANCES))
def test_a_name_on_an_instance(trainers, path, name):
    for trainer in trainers:
        assert name in dir(contract.instance_of(trainer, path))


def test_the_contract_lists_every_private_name_that_is_used():
    tables = (contract.IN_MODULES, contract.ON_TRAINER, contract.ON_INSTANCES)
    listed = {part for table in tables for path, name in pairs(table) for part in (name, *path.split("."))}
    used = set()
    for file in PACKAGE.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            is_own = isinstance(getattr(node, "value", None), ast.Name) and node.value.id == "self"
            if isinstance(node, ast.Attribute) and re.match("_[A-Za-z]", node.attr) and not is_own:
                used.add(node.attr)
    assert used - listed <= set(contract.NOT_REQUIRED.split())


def test_the_call_stack_tells_the_hook_and_who_has_had_it():
    seen = []

    class Looks(Classifier):
        def on_train_batch_end(self, *_):
            seen.append(moment_of(self.trainer))

    model, trainer = Looks(), make_trainer(max_steps=1)
    trainer.fit(model)
    (moment,) = seen
    assert (moment.method, moment.hook, moment.had[-1], moment.arguments[-1]) == ("fit", "on_train_batch_end", model, 0)


def test_a_lightning_whose_names_have_moved_is_refused_before_anything_changes(monkeypatch):
    import finders

    trainer = make_trainer()
    monkeypatch.setattr(contract, "_passed", set())
    monkeypatch.delattr("pytorch_lightning.trainer.call._call_configure_model")
    monkeypatch.delattr(trainer.fit_loop, "_data_source")
    before = dict(vars(trainer))
    for call in (snapshot.capture, finders.lr_find):
        with (
            no_steps(),
            pytest.raises(snapshot.UsageError, match=r"_call_configure_model, Trainer.fit_loop._data_source"),
        ):
            call(trainer, Classifier())
    assert vars(trainer) == before
