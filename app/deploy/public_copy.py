"""Decide what a run's published copy holds, for `push`, `deploy` and the shipped models."""

from pathlib import Path

from lm.runs import PAIRS, Run
from lm.sharing import copy_for_sharing, redact_record
from randombody import catalog
from synthetic.pairs_loading import make_public_table
from synthetic.tasks.pairs import TASK_NAME


def copy_run(run: Run, directory: Path, with_data: bool = False) -> Run:
    """Copy what the model needs to answer and, if `with_data`, any table of pairs."""
    has_table = run.record.data.get("task") == TASK_NAME
    record = redact_record(run.record, catalog.list_shipped_names(), has_table and with_data)
    files = {}
    if has_table:
        table, origin = make_public_table(run, with_data)
        record.data.update(origin=origin, fingerprint=table.fingerprint)
        files[PAIRS] = table.to_json()
    return copy_for_sharing(run, directory, record, files)
