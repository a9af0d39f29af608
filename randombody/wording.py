"""The names, definitions and number format that the results and the app share."""

TASK_LABELS = {
    "modular": "Modular addition",
    "needle": "Needle in a haystack",
    "addition": "Ten-digit addition",
    "dyck": "Balanced brackets",
    "composition": "Function composition",
}

DEFINITIONS = {
    "Body": "all the blocks of a model, between its embeddings and its output layer. A random "
    "body stays frozen at its random initial weights. A fully trained model trains its body too.",
    "Unembedding": "the output layer, which maps the last hidden state to logits. It and the "
    "token and position embeddings are the three embedding matrices.",
    "Exact match": "the share of held-out test problems whose whole answer is right. A score is "
    "exact match unless its column says otherwise. With several seeds it is the median, followed "
    "by the range if they differ.",
    "Token accuracy": "the share of answer tokens that are right, given the true answer so far.",
    "Modular addition": "a + b modulo 199, tested on pairs that training never shows.",
    "Needle in a haystack": "given up to 30 pairs of a marker and a value, recall the value of "
    "one marker.",
    "Ten-digit addition": "add two ten-digit numbers, digit by digit.",
    "Balanced brackets": "say whether a string of up to 60 brackets is balanced (a Dyck language).",
    "Function composition": "apply five functions in turn to a string of six digits, in a "
    "combination that training never shows.",
    "Tuned recipe": "our initialisation scales and learning rates, chosen for each task, with the "
    "SOAP optimiser (a variant of Adam that first rotates the gradients). The paper's recipe is "
    "GPT-2's initialisation with AdamW.",
    "Monarch": "a matrix that is the product of two block-diagonal ones, with a permutation.",
    "Lookup table": "a trained matrix outside the body. A token, or a pair of tokens, selects one "
    "of its rows, which is added to an activation or multiplies it.",
    "Control": "a run for comparison, with one thing changed. A run's failure counts only beside "
    "a control that succeeds.",
    "Bits per byte": "cross-entropy on validation text, per byte of text. Lower is better.",
    "Bigram": "a model that predicts each token from the one before it, by counting.",
    "ALiBi": "a fixed attention bias towards recent tokens, in place of position embeddings.",
    "Induction head": "an attention head that finds an earlier occurrence of the current token "
    "and copies what followed it.",
    "Chrono initialisation": "LSTM gate biases that start with memories of many lengths.",
}


def percent(fraction: float) -> str:
    """Format a fraction as a percentage, never rounding an imperfect score up to 100%."""
    return "100%" if fraction >= 1 else f"{min(fraction, 0.999):.1%}"
