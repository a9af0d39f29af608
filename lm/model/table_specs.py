"""The lookup tables of `--recipe tables`. To add one, give it a row in `TABLES`.

A lookup table is a trained matrix outside the body. Each position reads one row, which is as wide
as the model and changes the activation at one of the body's hook points. The bigram table and the
value table follow modded-nanogpt and nanochat, where the body is trained too.
"""

from typing import Any, Literal, NamedTuple

# Saved runs depend on these three primes, so they must never change.
PREVIOUS_FACTOR, TOKEN_FACTOR, HASH_MODULUS = 36_313, 27_191, 1_000_003


class TableSpec(NamedTuple):
    """What one kind of table does."""

    hook_point: str  # with "{layer}" in it, each layer has a table of its own
    selected_by: Literal["token", "previous token", "token pair"] = "token"
    effect: Literal["add", "gate"] = "add"  # a gate multiplies by 1 + the row

    @property
    def is_per_layer(self) -> bool:
        return "{layer}" in self.hook_point

    def get_row_indices(self, num_rows: int, tokens: Any, previous: Any) -> Any:
        if self.selected_by == "token pair":
            return (PREVIOUS_FACTOR * previous + TOKEN_FACTOR * tokens) % HASH_MODULUS % num_rows
        # BPE numbers its tokens roughly from common to rare. The rare ones share the last row.
        return (tokens if self.selected_by == "token" else previous).clip(max=num_rows - 1)

    def apply(self, x: Any, rows: Any) -> Any:
        return x + (rows if self.effect == "add" else x * rows)


# Each table's name for `--train` and `--without`.
TABLES = {
    "bigram-table": TableSpec("embedding", "token pair"),
    "query-table": TableSpec("blocks.{layer}.query"),
    "key-table": TableSpec("blocks.{layer}.key"),
    "value-table": TableSpec("blocks.{layer}.value"),
    "attention-gate": TableSpec("blocks.{layer}.heads", effect="gate"),
    "mlp-gate": TableSpec("blocks.{layer}.mlp.input", "previous token", "gate"),
}


class Table(NamedTuple):
    """One table of a model."""

    part: str  # its key in `TABLES`
    spec: TableSpec  # with the layer filled in
    num_rows: int
