"""Each private name of Lightning and of torch that the package uses is there, and is listed in the contract."""

import ast
import importlib
import pathlib
import re
import subprocess
import sys

import pytest
import torch

import snapshot
from snapshot.adapter import contract, interpreter
from snapshot.adapter.hooks import hook_position
from tests.kit import QUIET, Classifier, make_trainer, no_steps

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")
ROOT = pathlib.Path(snapshot.__file__).parents[1]
# The files that may use private names of Lightning.
PRIVATE = [
    *(ROOT / "snapshot/adapter").glob("*.py"),
    ROOT / "snapshot/resume/replay.py",
    ROOT / "finders/trial/loops.py",
    *(ROOT / f"snapshot/live/{name}.py" for name in ("loaders", "run_state")),
    ROOT / "snapshot/recovery/pieces.py",
    ROOT / "snapshot/recovery/step_undo.py",
    *(ROOT / f"snapshot/restart/{name}.py" for name in ("averaging", "files", "metrics")),
    ROOT / "facades/tuning.py",
]
# Names on objects that only a run makes, and those that only some versions have, which the code checks for.
NOT_REQUIRED = (
    "_batch_sampler _closure _computed _defaults _forward_cache _groups _groups_checked _orig_mod _update_count "
    "_broadcast_sigterm_tensor _fsdp_param_group _fsdp_param_groups _in_order _last_val_time "
    "_parse_time_interval_seconds _val_check_time_interval "
    # Those that an object has only once it is in use, and that are read with a default.
    "_class_path _experiment _fs _hparams _hparams_initial _should _sync "
    # Those that StochasticWeightAveraging sets in a fit.
    "_accumulate_grad_batches _max_epochs "
    # NumPy's.
    "_mmap "
    # Those that need TensorBoard or tensorboardX.
    "_default_hp_metric _ev_writer _file_name _get_file_writer _log_graph "
    # Parts of names, and our own.
    "_snaptune_pace _snaptune_steps_owed _asked_for _regrouped _dataloader _kwargs "
    "_answer _before _deciding_runs _figure _found_too _summary "
    "_as_hook _batch_ _batches _loop _is_built _plain _stays_on_host _has_warned"
)
SOURCES = [file for package in ("snapshot", "finders", "facades") for file in (ROOT / package).rglob("*.py")]


def pairs(table):
    return [(path, name) for path, names in table.items() for name in names.split()]


@pytest.mark.parametrize("strategy", ["SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"])
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_the_installed_lightning_and_torch_have_every_name(namespace, strategy, monkeypatch):
    lightning = importlib.import_module(namespace)
    trainer = lightning.Trainer(**QUIET)
    monkeypatch.setattr(contract, "_passed", set())
    trainer._accelerator_connector.strategy = getattr(lightning.strategies, strategy)()
    contract.check_contract(trainer)
    assert contract._passed == {type(trainer.strategy)}


def private_names(file):
    """As attributes, and in strings, as `getattr` and `patch` take them."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w. ]+", node.value):
            names.update(re.split("[. ]", node.value))
    return {name for name in names if re.match("_[A-Za-z]", name)}


def test_the_contract_lists_every_private_name_and_they_stand_only_where_they_may():
    tables = (contract.IN_MODULES, contract.ON_TRAINER, contract.ON_INSTANCES)
    listed = {part for table in tables for path, name in pairs(table) for part in (name, *path.split("."))}
    tables = (contract.IN_TORCH, *contract.IN_TORCH_FOR.values())
    of_torch = {part for table in tables for path, name in pairs(table) for part in (name, *re.split("[.:]", path))}
    assert set().union(*map(private_names, PRIVATE)) - listed - of_torch <= set(NOT_REQUIRED.split())
    listed -= {"_iterator"}  # torch's loaders have one too
    assert {file.name: used for file in SOURCES if file not in PRIVATE and (used := private_names(file) & listed)} == {}


def test_rewindable_does_not_import_lightning():
    code = "import sys; from snapshot import rewindable; print([each for each in sys.modules if 'lightning' in each])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"


def test_only_one_file_reaches_into_the_interpreter():
    tricks = re.compile(r"f_locals|gi_frame|currentframe|\bdis\.|PyFrame")
    assert [file.name for file in SOURCES if tricks.search(file.read_text())] == ["interpreter.py"]


def test_a_generator_shows_what_it_holds_and_takes_new_variables():
    def counting(order):
        count = 0
        for _ in order:
            yield (count := count + 1)

    order = [5, 6, 7]
    generator = counting(order)
    next(generator)
    assert any(each is order for each in interpreter.held_by(generator))
    has_iterator = any(isinstance(each, type(iter([]))) for each in interpreter.held_by(generator))
    assert has_iterator or sys.version_info >= (3, 15)  # which keeps a bare index, so a restart replays or warns
    interpreter.set_variables(generator, {"count": 10})
    assert (interpreter.variables_of(generator)["count"], list(generator)) == (10, [11, 12])
    assert (interpreter.variables_of(generator), interpreter.held_by(generator)) == (None, [])


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_lightning_keeps_in_variables_what_is_read_from_the_stack(namespace):
    call = importlib.import_module(f"{namespace}.trainer.call")
    launcher = importlib.import_module(f"{namespace}.strategies.launchers")._MultiProcessingLauncher
    wanted = {
        call._call_callback_hooks: "trainer hook_name args callback",
        call._call_lightning_module_hook: "trainer hook_name args",
        call._call_lightning_datamodule_hook: "trainer hook_name args",
        call._call_strategy_hook: "trainer hook_name args",
        importlib.import_module(namespace).Trainer._run: "self ckpt_path",
        launcher.launch: "trainer args",
    }
    for function, names in wanted.items():
        assert set(names.split()) <= set(function.__code__.co_varnames), function


def test_the_call_stack_tells_the_hook_and_who_has_had_it():
    seen = []

    class Looks(Classifier):
        def on_train_batch_end(self, *_):
            seen.append(hook_position(self.trainer))

    model, trainer = Looks(), make_trainer(max_steps=1)
    trainer.fit(model)
    (position,) = seen
    assert (position.method, position.hook, position.called[-1], position.arguments[-1]) == (
        "fit",
        "on_train_batch_end",
        model,
        0,
    )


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


def test_a_torch_whose_names_have_moved_is_refused(monkeypatch):
    monkeypatch.setattr(contract, "_passed", set())
    monkeypatch.delattr(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__")
    monkeypatch.delattr(torch, "_foreach_norm")
    with pytest.raises(snapshot.UsageError, match=r"torch 2.* lacks torch._foreach_norm, .*LoaderIter._base_seed"):
        snapshot.capture(make_trainer(), Classifier())
