"""`load_corpus`: a story run's tokenized data, which must agree with its parent's."""

import logging
from dataclasses import replace
from functools import partial

from accelerate.utils import gather_object

from lm.errors import UserError
from lm.migrations import find_legacy_corpus, migrate_corpus, migrate_reader
from lm.runs import Run
from lm.text.corpus import Corpus, find_cached_corpus, prepare_corpus
from lm.text.hub import HubError
from lm.text.sources import find_data
from lm.text.tokenizer import Tokenizer
from lm.training.hardware import get_distributed_state
from lm.training.options import StoryOptions
from lm.training.pretrained import Parent, PretrainedModel, SourceModel

log = logging.getLogger(__name__)


def load_corpus(options: StoryOptions, parent: Parent = None) -> Corpus:
    """Tokenize the data, or find its tokens in the cache.

    A `UserError` on any process is raised on all, so that they exit or fall back together.
    """
    errors = []
    with get_distributed_state().local_main_process_first():  # the others then find the cache
        try:
            if isinstance(parent, Run):
                corpus = _load_resumed_corpus(options, parent)
            else:
                corpus = _tokenize_data(options, parent)
        except UserError as error:
            errors.append(error)
    if errors := gather_object(errors):
        raise errors[0]
    return corpus


def _load_resumed_corpus(options: StoryOptions, run: Run) -> Corpus:
    tokenizer, recorded = Tokenizer.load(str(run.directory)), run.record.data
    if not (corpus := find_legacy_corpus(recorded, tokenizer)):
        try:
            return _tokenize_data(options, run)
        except HubError:
            if not (corpus := find_cached_corpus(recorded["fingerprint"], tokenizer)):
                raise
    log.info("Continuing with the cached tokens that the run began on.")
    return _set_origin(corpus, recorded["origin"])


def _tokenize_data(options: StoryOptions, parent: Parent) -> Corpus:
    # Trained embeddings fit only their own tokenizer, whatever fitting a new one would give.
    previous = parent.embeddings if isinstance(parent, PretrainedModel) else parent
    tokenizer = Tokenizer.load(str(previous.directory)) if previous else None
    data = find_data(
        str(options.data),
        options.text_column,
        encoding=options.encoding,
        separator=options.separator,
    )
    if isinstance(parent, Run):
        data.reader = migrate_reader(data.reader, parent.record.data)
    source: Tokenizer | int
    if options.vocab_size and not options.inherits_embeddings:
        source = options.vocab_size  # on resuming too, so that the cache's key matches
    else:
        source = tokenizer or Tokenizer.load(str(options.tokenizer))
    max_documents = options.max_documents or None
    corpus = prepare_corpus(data, source, max_documents)
    if tokenizer and tokenizer.json != corpus.tokenizer.json:
        corpus = prepare_corpus(data, tokenizer, max_documents)
    prepare = partial(prepare_corpus, data, tokenizer or source, max_documents)
    if isinstance(parent, Run):
        corpus = migrate_corpus(corpus, parent.record.data, prepare, resuming=True)
    elif parent:
        for model in parent.models.values():
            if model.record and model.record.kind == options.kind:
                corpus = migrate_corpus(corpus, model.record.data, prepare, resuming=False)
                if model.weights:  # a seed has learned nothing
                    _report_overlap(corpus, model, model.record.data["fingerprint"])
    log.info(corpus.format_summary())
    return _set_origin(corpus, data.name)


def _set_origin(corpus: Corpus, origin: str) -> Corpus:
    """The cache omits the origin, since the same documents may come from several."""
    return replace(corpus, metadata={"origin": origin} | corpus.metadata)


def _report_overlap(corpus: Corpus, parent: SourceModel, fingerprint: str) -> None:
    """Warn of validation documents that the parent trained on, if its tokens are still cached.

    The hash cannot prevent that where the parent was split another way, or it holds out nothing.
    """
    if fingerprint == corpus.metadata["fingerprint"]:
        return
    previous = find_cached_corpus(fingerprint, Tokenizer.load(str(parent.directory)))
    if previous and (seen := previous.count_trained_on(corpus.validation)):
        log.warning(
            f"{parent.name} was trained on {seen:,} of the {len(corpus.validation):,} validation "
            "documents. Give --data a directory with a train file, and a validation file of new "
            "text."
        )
