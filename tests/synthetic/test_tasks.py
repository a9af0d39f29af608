"""Each task's labels, checked against plain Python that sees only the typed form of a problem."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm.errors import UserError
from synthetic.task import PAD, hash_rows, strip_padding
from synthetic.tasks import TASKS, make_task
from synthetic.tasks.addition import Addition
from synthetic.tasks.composition import Composition
from synthetic.tasks.dyck import UNBALANCED, Dyck


def solve_addition(task, text):
    return str(sum(map(int, text.split("+"))))


def solve_needle(task, text):
    pairs, query = text.split(" ? ")
    return dict(pair.split(":") for pair in pairs.split())[query]


def solve_parentheses(task, text):
    while "()" in text:
        text = text.replace("()", "")
    return "unbalanced" if text else "balanced"


def solve_composition(task, text):
    words, digits = text.split(" : ")
    for slot, word in zip("abcde", words.split(), strict=False):
        if word != "0":
            name = slot + word if word.isdigit() else word
            values, order = (table[task.function_names.index(name)] for table in task.lookup_tables)
            if task.slots["abcde".index(name[0])] == "b":
                digits = digits.translate(str.maketrans("0123456789", "".join(map(str, values))))
            else:
                digits = "".join(digits[index] for index in order)
    return digits


def solve_khop(task, text):
    hops, letters = text.split(" : ")
    index = len(letters) - 1
    for _ in range(int(hops)):
        if not (index := letters.rfind(letters[index], 0, index) + 1):
            return "none"
    return letters[index]


CASES = [
    ("addition", {}, solve_addition),
    ("addition", {"digits": "18"}, solve_addition),
    ("long-addition", {}, solve_addition),
    ("long-addition", {"digits": "37"}, solve_addition),
    ("modular", {}, lambda task, text: str(int(solve_addition(task, text)) % 199)),
    ("needle", {}, solve_needle),
    ("needle", {"markers": "3", "values": "9"}, solve_needle),
    ("dyck", {}, solve_parentheses),
    ("composition", {}, solve_composition),
    ("composition", {"slots": "pbp", "seen": "9", "displacement": "2"}, solve_composition),
    ("composition", {"train_on": "base", "seen_out_of_order": "50"}, solve_composition),
    ("composition-direct", {"slots": "pb", "functions": "24", "seen": "250"}, solve_composition),
    ("khop", {}, solve_khop),
]
each_case = pytest.mark.parametrize(("name", "sizes", "reference"), CASES)


def list_rows(array):
    return [row[row != PAD].tolist() for row in array]


@each_case
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), progress=st.floats(0, 1))
def test_labels_match_reference_and_prompts_parse(name, sizes, reference, seed, progress):
    task, rng = make_task(name, sizes), np.random.default_rng(seed)
    for problems in (task.sample(rng, 6), task.sample_train(rng, 6, progress)):
        for prompt, answer in zip(
            list_rows(problems.prompts), problems.answers.tolist(), strict=True
        ):
            answer = answer if task.labels_each_token else strip_padding(answer)
            typed = task.show_problem(prompt)
            assert task.parse(typed) == prompt
            assert task.solve(prompt) == answer
            assert task.show_answer(answer) == reference(task, typed)
            assert len(prompt) + len(answer) * (not task.labels_each_token) <= task.context


@pytest.mark.slow
@each_case
def test_train_and_test_sets_disjoint(name, sizes, reference):
    task, rng = make_task(name, sizes), np.random.default_rng(0)
    width = len(task.slots) if isinstance(task, Composition) else None
    tested = {tuple(prompt[:width]) for prompt in list_rows(task.test_set().prompts)}
    for progress in np.linspace(0, 1, 20):
        trained = list_rows(task.training_set(rng, 200, progress).prompts)
        assert len(trained) == 200
        assert not tested & {tuple(prompt[:width]) for prompt in trained}


def test_score_last_khop_label_when_none():
    task = make_task("khop", {})
    labels = np.array([[*task.solve(task.parse("1 : abac")), PAD]])
    assert task.answer_mask(labels).tolist() == [[False, False, False, True, True, False]]


def test_hash_ignores_padding_not_order():
    assert (
        hash_rows(np.array([[1, 2, PAD]]))
        == hash_rows(np.array([[1, 2]]))
        != hash_rows(np.array([[2, 1]]))
    )


def test_default_sizes_match_papers():
    assert len(make_task("modular", {}).test_set().prompts) == pytest.approx(199**2 / 20, rel=0.05)
    assert len(Composition().test_set().prompts) == 3025
    assert len(Composition(train_on="base").train_compositions) == 21
    labels = Dyck().sample(np.random.default_rng(0), 5000).answers
    assert (labels == UNBALANCED).mean() == pytest.approx(0.68, abs=0.02)
    sums = list_rows(Addition().sample(np.random.default_rng(0), 100).prompts)
    assert all(re.fullmatch(r"\d{10}\+\d{10}", Addition().show_problem(prompt)) for prompt in sums)


@pytest.mark.parametrize("displacement", range(6))
def test_displacement_counts_moved_slots(displacement):
    task = Composition(displacement=displacement)
    for prompt in list_rows(task.sample(np.random.default_rng(0), 50).prompts):
        assert len(re.findall("[a-e]", task.show_problem(prompt))) == displacement


def test_composition_steps_match_prefixes():
    task = Composition(slots="bpbpb")
    steps = np.reshape(task.solve(task.parse("1 2 3 4 1 : 381904")), (5, 6))
    assert task.show_answer(steps[1].tolist()) == solve_composition(task, "1 2 0 0 0 : 381904")


@pytest.mark.parametrize(("text", "fault"), [("(())", None), ("())(", 2), ("()(()", 2), ("((", 0)])
def test_first_fault_finds_unmatched_bracket(text, fault):
    assert Dyck().find_unmatched(Dyck().parse(text)) == fault


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("addition", " 1,234 + 56 = ", "1234+56"),
        ("addition", "1 000 000+００７=?", "1000000+7"),
        ("long-addition", "1 000,000+００７ = ?", "1000000+7"),
        ("modular", "(12 + 190) mod 199 =", "12+190"),
        ("dyck", "( ( ) ) ?", "(())"),
        ("needle", "3: 17, 9=101 ?9", "3:17 9:101 ? 9"),
        ("composition", "20413:3 8 1 9 0 4", "2 0 4 1 3 : 381904"),
        ("composition", "C2, id, c4, 1, 3 : 381904", "c2 0 4 1 3 : 381904"),
        ("khop", "2:ABC adb", "2 : abcadb"),
    ],
)
def test_parse_accepts_common_variations(name, typed, meant):
    task = make_task(name, {})
    assert task.show_problem(task.parse(typed)) == meant


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("addition", "12345678901+1", "0 to 9,999,999,999"),
        ("addition", "1,5+2", "whole numbers"),
        ("addition", "10²+1", "whole numbers"),
        ("addition", "-1+2", "whole numbers"),
        ("addition", "1" * 5000, "at most 1,000 characters"),
        ("long-addition", "1+" + "1" * 1001, "at most 1,000 digits"),
        ("long-addition", "1.5+2", "whole numbers"),
        ("modular", "199+0", "0 to 198"),
        ("modular", "1+2 mod 7", "only modulo 199"),
        ("dyck", "()" * 31, "1 to 60"),
        ("dyck", "[]", "round brackets"),
        ("needle", "31:5 ? 31", "between 1 and 30"),
        ("needle", "3:128 ? 3", "between 1 and 127"),
        ("needle", "3:1 3:2 ? 3", "only once"),
        ("needle", "3:1 ? 4", "listed: 3"),
        ("composition", "5 0 0 0 0 : 123456", "a1 to e4"),
        ("composition", "1 0 0 0 0 : 12345", "6 digits"),
        ("khop", "5 : abc", "1 to 4 hops"),
        ("khop", "1 : abbc", "as in bb"),
    ],
)
def test_parse_errors_state_valid_range(name, typed, message):
    with pytest.raises(UserError, match=message):
        make_task(name, {}).parse(typed)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
@given(text=st.text() | st.text("0123456789 +:?=,()abc"))
def test_parse_or_reject_any_text(name, text):
    task = make_task(name, {})
    try:
        prompt = task.parse(text)
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert task.parse(task.show_problem(prompt)) == prompt


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("sums", {}, "Choose addition"),
        ("addition", {"width": "3"}, "it has digits"),
        ("addition", {"digits": "ten"}, "a value like 10"),
        ("addition", {"digits": "99"}, "between 3 and 18"),
        ("nowhere:Task", {}, "Could not import"),
        ("pathlib:Path", {}, "not a subclass"),
    ],
)
def test_make_task_rejects_invalid_names_and_sizes(name, sizes, message):
    with pytest.raises(UserError, match=message):
        make_task(name, sizes)
