"""One bar for a search, of the Trainer's own kind."""

import contextlib
import itertools
import os
import re
import struct
import sys
import threading

import pytest
import rich
from pytorch_lightning.callbacks import RichProgressBar, TQDMProgressBar

from tests import kit
from tests.finders.helpers import At, find_rate, find_size


def both(trainer, model):
    find_size(trainer, model)
    find_rate(trainer, model)


def run(bar, inside):
    trainer = kit.make_trainer(bar(), At("on_train_batch_end" if inside else None, both, 2), enable_progress_bar=True)
    if not inside:
        both(trainer, kit.seeded())
    trainer.fit(kit.seeded())


@contextlib.contextmanager
def terminal(monkeypatch):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, line = pty.openpty()
    pytest.importorskip("fcntl").ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    shown = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown.extend(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        with open(line, "w") as stream, monkeypatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setattr(sys, "stdout", stream)
            rich.reconfigure()  # its console decides once whether it is on a terminal
            yield shown
    finally:
        reader.join()
        os.close(screen)
        rich.reconfigure()


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("bar", [TQDMProgressBar, pytest.param(RichProgressBar, marks=pytest.mark.integration)])
def test_on_a_terminal(bar, inside, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", itertools.count(1).__next__)  # or a quick search may be drawn only once
    with terminal(monkeypatch) as shown:
        run(bar, inside)
    text = shown.decode()
    assert "Finding the batch size" in text
    assert "Finding the learning rate" in text
    assert "rate ..." not in text
    assert re.search(r"(coarse trials|trials|sweep), rate [\d.e-]+, \d+:\d\d left", text)
    assert "Finding" not in text[text.index("Epoch 2") :]


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_a_file_gets_one_line_for_each_search(bar, capsys):
    both(kit.make_trainer(bar(), enable_progress_bar=True), kit.seeded())
    assert capsys.readouterr() == ("Finding the batch size ...\nFinding the learning rate ...\n", "")


def test_without_a_bar_nothing_is_printed(capfd):
    both(kit.make_trainer(), kit.seeded())
    assert capfd.readouterr() == ("", "")
