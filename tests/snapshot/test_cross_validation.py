import runpy
from pathlib import Path

import pytest

from tests import kit

EXAMPLE = Path(__file__).parents[2] / "docs/examples/cross_validation.py"


@pytest.mark.integration
def test_each_fold_equals_a_run_on_fresh_objects():
    example, outcomes = runpy.run_path(str(EXAMPLE)), []

    def run_fold(trainer, model, fold):
        outcomes.append((example["run_fold"](trainer, model, fold), kit.outcome(trainer, model)))

    example["cross_validate"].__globals__["run_fold"] = run_fold
    example["cross_validate"](*example["build"]())
    for fold in range(example["FOLDS"]):
        run_fold(*example["build"](), fold)
    assert outcomes[:5] == outcomes[5:]
    assert min(score for score, _ in outcomes) > 0.9
