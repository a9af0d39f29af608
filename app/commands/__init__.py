"""The subcommands of `randombody`. Each is a dataclass of options and a function that takes it.

The dataclass's docstring and annotations are the `--help` text. The functions import torch and
Gradio themselves, so that `--help` starts quickly.
"""

from collections.abc import Callable
from typing import Any

from app.commands import inference, research, sharing, training
from lm.training.options import StoryOptions
from synthetic.options import TaskOptions

COMMANDS: dict[str, tuple[type, Callable[[Any], None]]] = {
    "demo": (sharing.DemoOptions, sharing.serve_demo),
    "train-lm": (StoryOptions, training.train_lm),
    "train-synthetic": (TaskOptions, training.train_synthetic),
    "sweep": (training.SweepOptions, training.sweep),
    "generate": (inference.GenerateOptions, inference.generate_stories),
    "solve": (inference.SolveOptions, inference.solve_problems),
    "score": (inference.ScoreOptions, inference.score_continuation),
    "evaluate": (inference.EvaluateOptions, inference.evaluate_model),
    "compare": (research.CompareOptions, research.compare_runs),
    "analyze": (research.AnalyzeOptions, research.analyze_model),
    "universal": (research.UniversalOptions, research.compile_target),
    "reproduce": (research.ReproduceOptions, research.run_experiments),
    "export": (sharing.ExportOptions, sharing.export_model),
    "push": (sharing.PushOptions, sharing.push_run),
    "deploy": (sharing.DeployOptions, sharing.deploy_app),
}
