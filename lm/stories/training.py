"""`train-lm`: from the user's options to a corpus and a config, and then to the trainer."""

import logging
from dataclasses import replace
from pathlib import Path

from lm.errors import UserError
from lm.files import is_nonempty_dir
from lm.runs import Run
from lm.stories.budget import choose_batch_size, choose_width, count_hub_documents
from lm.stories.dataset import StoryDataset, count_windows
from lm.stories.loading import load_corpus
from lm.stories.recipes import MIN_STEPS, make_story_recipe
from lm.text.corpus import Corpus
from lm.text.hub import HubUnreachableError, is_hub_id
from lm.text.sources import SAMPLE, require_data
from lm.training.config import RunConfig
from lm.training.hardware import log_hardware
from lm.training.merge import get_run_directory, merge_options
from lm.training.options import TINYSTORIES, StoryOptions
from lm.training.pair import get_first_run_options, get_twin_options, is_pair
from lm.training.parent import ModelFinder, open_parent
from lm.training.pretrained import Parent, get_previous_run
from lm.training.process_state import isolate_training
from lm.training.resolve import count_epoch_steps, resolve_config
from lm.training.runtime import RuntimeSettings
from lm.training.trainer import TrainingJob, train

DATA_OPTIONS = ("data", "text_column", "encoding", "separator", "max_documents", "name_swap")
DEFAULT_MAX_EPOCHS = 4  # of a run with no explicit length; more passes gain little
TINYSTORIES_NAME_SWAP = 0.8  # in other text, the names may be facts
# A batch this large uses most of the vocabulary, so a sampled softmax would save little.
MIN_TOKENS_FOR_INDEPENDENT_ROWS = 1 << 14

log = logging.getLogger(__name__)


@isolate_training()
def train_on_stories(
    user_options: StoryOptions, find_model: ModelFinder = Path, fallback: str = ""
) -> list[Run]:
    """Train a language model or a pair. Return the runs on the main process, else `[]`.

    `fallback` is the reason to record if the run is on `sample` in place of the Hub's data.
    """
    first_options = get_first_run_options(user_options)
    parent = open_parent(first_options, find_model)
    options = merge_story_options(first_options, parent)
    runtime = RuntimeSettings.from_options(options)
    log_hardware(runtime.precision, runtime.threads)
    try:
        corpus = load_corpus(options, parent)
    except HubUnreachableError as error:
        return train_on_stories(_fall_back_to_sample(user_options, error), find_model, str(error))
    if fallback:
        corpus.metadata["fallback"] = fallback
    job = _make_job(options, corpus, parent)
    if not is_pair(user_options):
        return train(job)
    twin_options = get_twin_options(user_options, job.config)
    parent = open_parent(twin_options, find_model)
    return train(job, _make_job(merge_story_options(twin_options, parent), corpus, parent))


def _make_job(options: StoryOptions, corpus: Corpus, parent: Parent) -> TrainingJob:
    config = resolve_story_config(options, corpus.tokenizer.size, len(corpus.train), parent)
    runtime = RuntimeSettings.from_options(options)
    return TrainingJob(config, StoryDataset(corpus, config), parent, runtime)


def merge_story_options(user_options: StoryOptions, parent: Parent = None) -> StoryOptions:
    """Complete the options from the parent, and add the defaults that the data depends on."""
    options = merge_options(user_options, parent)
    if user_options.data:
        require_data(user_options.data)
    elif run := get_previous_run(parent):
        inherited = {key: run.record.settings[key] for key in DATA_OPTIONS}
        if options.epochs:  # an epoch is the whole data set, whatever part the parent read
            del inherited["max_documents"]
        options = options.with_defaults(**inherited)
    options = options.with_defaults(data=TINYSTORIES, recipe="tuned")
    if not isinstance(parent, Run):
        if run := get_previous_run(parent):
            options = options.with_defaults(context=run.record.model.context)
        recipe = make_story_recipe(options).model
        options = options.with_defaults(context=recipe.context, width=choose_width(options))
        if not (options.tokenizer or options.inherits_embeddings):
            options = options.with_defaults(vocab_size=recipe.vocab_size)
    data = str(options.data)
    if is_hub_id(data):
        return options.with_defaults(max_documents=count_hub_documents(options))
    # An absolute path lets --resume work from any working directory.
    return replace(options, data=data if data == SAMPLE else str(Path(data).expanduser().resolve()))


def resolve_story_config(
    options: StoryOptions, vocab_size: int, token_count: int = 0, parent: Parent = None
) -> RunConfig:
    """Return the config of a run on a corpus of `token_count` training tokens."""
    if isinstance(parent, Run):
        return parent.record
    name_swap = TINYSTORIES_NAME_SWAP * (
        options.data == TINYSTORIES and options.recipe in ("tuned", "tables")
    )
    recipe = make_story_recipe(options).override(vocab_size=vocab_size, name_swap=name_swap)
    window_count = count_windows(token_count, recipe.model.context)
    recipe = recipe.override(batch_size=choose_batch_size(options, window_count))
    config = resolve_config(options, recipe, parent)
    if options.epochs:
        steps = count_epoch_steps(options.epochs, window_count, config.batch_size)
        config = replace(config, steps=steps)
    elif not (options.steps or options.minutes):
        steps_per_epoch = window_count / config.batch_size
        config = replace(config, steps=max(MIN_STEPS, round(DEFAULT_MAX_EPOCHS * steps_per_epoch)))
    is_large = config.batch_size * config.model.context >= MIN_TOKENS_FOR_INDEPENDENT_ROWS
    return replace(config, independent_rows=is_large, predicts_original_names=config.name_swap > 0)


def _fall_back_to_sample(user_options: StoryOptions, error: HubUnreachableError) -> StoryOptions:
    """Return the options of a short run on `sample`, which leaves the real run's directory free."""
    out = Path(f"{get_run_directory(user_options)}-{SAMPLE}")
    if (
        user_options.data
        or user_options.out
        or user_options.resume
        or user_options.inherits_embeddings
    ):
        raise error
    if is_nonempty_dir(out):
        raise UserError(f"{error} {out} already holds a run on `sample`. Try again when online.")
    log.warning(f"{error} Doing a short run on `sample`, which is not TinyStories, in {out}.")
    steps = min(user_options.steps or MIN_STEPS, MIN_STEPS)
    return replace(
        user_options, data=SAMPLE, out=out, text_column=None, steps=steps, epochs=None, minutes=None
    )
