"""Find the settings that differ between runs, so that a comparison hides no confound.

The settings are read from everything that config.json records, so a new hyperparameter is
compared without a change here.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from lm.training.options import parse_assignments
from randombody.config_file import ASSIGNMENT_OPTIONS

if TYPE_CHECKING:
    from lm.runs import RunRecord

# Fields of a run's record that are outcomes, bookkeeping, or copies of another key.
IGNORED_KEYS = (
    *("step", "seconds", "validation", "body_digest", "frozen_digest"),
    *("format_version", "seed", "settings.save_every"),
)
# Flags whose resolved value config.json records under another name.
RESOLVED_NAMES = {"body": "trained", "train": "trained", "lora": "lora_rank", "set": "sizes"}
# The prefix of a sweep's columns that hold resolved values, not flags.
RESOLVED = "config."
# These hash a custom class's behaviour, so they also follow its sizes and the model's shape.
BEHAVIOR_FINGERPRINTS = ("fingerprints.task", "fingerprints.architecture")


def describe_run_differences(records: Mapping[str, RunRecord]) -> list[str]:
    """Return a line for each setting that differs, with the names of the runs behind each value."""
    differences = _find_differences(list(records.values()))
    return [_format_line(name, values, list(records)) for name, values in differences.items()]


def describe_sweep_differences(
    records: Sequence[RunRecord], points: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Return a line for each setting that differs although the grid does not name it.

    `points` holds each run's grid values. A line reads "model.heads: 2 (body=random); 4 (...)".
    """
    axes = list(points[0]) if points else []
    requested = [_get_resolved_name(axis) for axis in axes]
    lines = []
    for name, values in _find_differences(records).items():
        is_requested = any(f".{name}".endswith(f".{suffix}") for suffix in requested)
        if is_requested or name in BEHAVIOR_FINGERPRINTS:  # the table has their column
            continue
        # Label the values with only the axes that they depend on.
        causes = axes
        for axis in axes:
            others = [cause for cause in causes if cause != axis]
            labels = _label_points(points, others)
            if len(set(zip(labels, values, strict=True))) == len(set(labels)):
                causes = others  # each label still has a single value
        lines.append(_format_line(name, values, _label_points(points, causes)))
    return lines


def list_sweep_settings(record: RunRecord) -> dict[str, str]:
    """Return a run's flags under the names that a grid uses, its fingerprints, and the rest."""
    flags = dict(record.settings)
    del flags["save_every"], flags["keep_checkpoints"]
    for option in flags.keys() & ASSIGNMENT_OPTIONS:
        flags[option] = parse_assignments(flags[option])
    settings = {name.replace("-", "_"): value for name, value in _flatten_dict(flags).items()}
    for name, value in _list_settings(record).items():
        if "fingerprint" in name:
            settings[name] = value
        elif not name.endswith("seed"):
            settings[RESOLVED + name] = value
    return {
        name: "+".join(map(str, v)) if isinstance(v, list | tuple) else _format_setting(v)
        for name, v in settings.items()
    }


def find_sweep_columns(runs: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the settings that tell the runs apart, given each one's `list_sweep_settings`.

    These are the flags and fingerprints that differ, and any resolved value that differs although
    they are equal, as after a change to a recipe.
    """

    def count_groups(names: Sequence[str]) -> int:
        return len({tuple(run.get(name, "none") for name in names) for run in runs})

    names = dict.fromkeys(name for run in runs for name in run)
    differing = [name for name in names if count_groups([name]) > 1]
    for name in set(BEHAVIOR_FINGERPRINTS) & set(differing):
        if len({run[name] for run in runs if name in run}) == 1:  # the others have recorded none
            differing.remove(name)
    flags = [name for name in differing if not name.startswith((RESOLVED, *BEHAVIOR_FINGERPRINTS))]
    causes = [name for name in flags if name != "seed"]
    return [k for k in differing if k in flags or count_groups([*causes, k]) > count_groups(causes)]


def _find_differences(records: Sequence[RunRecord]) -> dict[str, list[str]]:
    """Return every run's value of each setting on which the runs disagree."""
    settings = [_list_settings(record) for record in records]
    differences = {}
    for name in dict.fromkeys(name for run in settings for name in run):
        values = [run.get(name) for run in settings]
        is_body_specific = ".body_options." in name and not all(name in run for run in settings)
        if any(value != values[0] for value in values) and not is_body_specific:
            differences[name] = [_format_setting(value) for value in values]
    return differences


def _list_settings(record: RunRecord) -> dict[str, Any]:
    """Return a run's resolved configuration by dotted name, such as "model.scales.value"."""
    config = asdict(record)
    del config["settings"]
    config["model"]["trained"] = record.model.trained_parts
    # The other keys of `data` are statistics of the data.
    data_keys = ["task", "sizes"] if record.kind == "task" else ["origin", "fingerprint"]
    if record.data.get("task") == "pairs":
        data_keys.append("fingerprint")
    config["data"] = {key: record.data[key] for key in data_keys}
    settings = _flatten_dict(config)

    # Add the flags that the resolved configuration does not already hold, such as --precision.
    resolved = {part for name in settings for part in name.split(".")}
    for flag, value in record.settings.items():
        if _get_resolved_name(flag) not in resolved:
            settings[f"settings.{flag}"] = value
    return {
        name: value
        for name, value in settings.items()
        if name not in IGNORED_KEYS and name.partition(".")[0] not in IGNORED_KEYS
    }


def _flatten_dict(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= _flatten_dict(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _get_resolved_name(option: str) -> str:
    """Return the configuration's name for an option, such as "sizes.digits" for "set.digits"."""
    flag, dot, key = option.replace("-", "_").partition(".")
    return RESOLVED_NAMES.get(flag, flag) + dot + key


def _label_points(points: Sequence[Mapping[str, Any]], axes: Sequence[str]) -> list[str]:
    return [" ".join(f"{axis}={point[axis]}" for axis in axes) for point in points]


def _format_setting(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, float):
        return f"{value:.8g}"
    return value if isinstance(value, str) else json.dumps(value)


def _format_line(name: str, values: Sequence[str], labels: Sequence[str]) -> str:
    labels_by_value: dict[str, list[str]] = defaultdict(list)
    for value, label in zip(values, labels, strict=True):
        if label not in labels_by_value[value]:
            labels_by_value[value].append(label)
    groups = (f"{value} ({', '.join(group)})" for value, group in labels_by_value.items())
    return f"{name}: {'; '.join(groups)}"
