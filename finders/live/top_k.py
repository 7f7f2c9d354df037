"""What a run's ModelCheckpoints remember of their files."""

from typing import Any

from snapshot.interface import Trainer, is_a

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")


def follow_moves(trainer: Trainer, moves: dict[str, str]) -> None:
    for saver in _savers(trainer) if moves else ():
        saver.best_k_models = {moves.get(path, path): score for path, score in saver.best_k_models.items()}
        for name in _PATHS:
            path = getattr(saver, name)
            setattr(saver, name, moves.get(path, path))


def follow_lower_top_k(trainer: Trainer) -> None:
    """A ModelCheckpoint that knows more files than its `save_top_k` would never delete one again. The surplus stay."""
    for saver in _savers(trainer):
        if 0 < saver.save_top_k <= len(saver.best_k_models):
            scores = saver.best_k_models
            best = sorted(scores, key=scores.get, reverse=saver.mode == "max")[: saver.save_top_k]
            saver.best_k_models = {path: scores[path] for path in best}
            saver.kth_best_model_path, saver.kth_value = best[-1], scores[best[-1]]


def _savers(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]
