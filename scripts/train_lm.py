"""Train a story model: accelerate launch scripts/train_lm.py --help

It calls `train_on_stories` in lm/stories/training.py, which loads the data, resolves the
configuration and calls `train`. In lm/training, trainer.py has the loop and step.py the step.
"""

import sys

from app.cli import main

if __name__ == "__main__":
    main(["train-lm", *sys.argv[1:]])
