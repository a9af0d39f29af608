"""Resolve a run as the trainers do, for code that drives the training step itself."""

from lm.stories.dataset import StoryDataset
from lm.stories.loading import load_corpus
from lm.stories.training import merge_story_options, resolve_story_config
from lm.training.config import RunConfig
from lm.training.dataset import Dataset
from lm.training.options import StoryOptions
from lm.training.runtime import RuntimeSettings
from synthetic.options import TaskOptions
from synthetic.training import load_task, make_task_dataset, merge_task_options, resolve_task_config


def prepare_run(options: StoryOptions | TaskOptions) -> tuple[RunConfig, Dataset, RuntimeSettings]:
    if isinstance(options, StoryOptions):
        options = merge_story_options(options)
        corpus = load_corpus(options)
        config = resolve_story_config(options, corpus.tokenizer.size, len(corpus.train))
        return config, StoryDataset(corpus, config), RuntimeSettings.from_options(options)
    options = merge_task_options(options)
    config = resolve_task_config(options, task := load_task(options))
    dataset = make_task_dataset(options.dataset_name, task, config)
    return config, dataset, RuntimeSettings.from_options(options)
