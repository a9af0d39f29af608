"""Train a model on a task: accelerate launch scripts/train_synthetic.py --help

It calls `train_on_task` in synthetic/training.py, which builds the task, resolves the
configuration and calls `train`. In lm/training, trainer.py has the loop and step.py the step.
"""

import sys

from app.cli import main

if __name__ == "__main__":
    main(["train-synthetic", *sys.argv[1:]])
