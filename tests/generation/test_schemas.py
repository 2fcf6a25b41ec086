"""Schemas as clients write them: in wrappers, silent on other properties, and shared by samples."""

import json
import sys

import jsonschema
import llguidance
import numpy as np
import pytest
from helpers import DEMO

from k3tui import Budget, Job, Message, Sampling, generate
from k3tui.chat.schemas import closed
from k3tui.errors import BudgetError, UsageError
from k3tui.units import MB

DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}


def having(*names, **schemas):
    properties = dict.fromkeys(names, DIGIT) | schemas
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def written(model, response_format, prompt="Once", **options):
    """The answer of a model that would always rather write another property."""
    more = Sampling(logit_bias={model.tokenizer.encode(",")[0]: 100})
    options = {"max_tokens": 100, "sampling": more} | options
    job = Job(model, prompt, response_format=response_format, **options)
    list(generate(job))
    return job.text


def paths(value, path=""):
    if isinstance(value, dict):
        return [found for key in value for found in paths(value[key], f"{path}{key}")]
    if isinstance(value, list):
        return [found for item in value for found in paths(item, path)]
    return [path]


FERRY = having("decks")
NAMED = {"name": "p", "strict": True, "schema": FERRY}
WRAPPED = [
    NAMED,
    {"json_schema": NAMED},
    {"type": "json_schema", "json_schema": NAMED},
    {"type": "json_schema", "json_schema": FERRY},
    {"model": "m", "response_format": {"type": "json_schema", "json_schema": NAMED}},
    {"type": "json_schema", **NAMED},
    {"text": {"format": {"type": "json_schema", **NAMED}}},
    {"type": "function", "function": {"name": "p", "parameters": FERRY}},
]


def test_a_wrapped_schema_is_enforced_however_it_arrives(demo, cli, tmp_path):
    expected = written(demo, fitting(FERRY))
    for wrapped in WRAPPED:
        assert written(demo, fitting(wrapped)) == expected
        assert written(demo, {"type": "json_schema", "json_schema": wrapped}) == expected
    for type_ in ("json_schema", "json_object"):
        assert written(demo, {"type": type_, **NAMED}) == expected
    (tmp_path / "s").write_text(json.dumps(NAMED))
    ended = cli("run", DEMO, "--prompt", "Once", "--json-schema", "s", "--gen", 60)
    assert paths(json.loads(ended.out)) == ["decks"]
    with pytest.raises(UsageError, match="should be an object"):
        written(demo, fitting(NAMED | {"schema": json.dumps(FERRY)}))


def test_a_wrapper_is_no_part_of_the_prompt_and_a_property_may_be_named_like_one(demo):
    plain, wrapped = (
        Job(demo, [Message("user", "Hi")], response_format=fitting(schema))
        for schema in (FERRY, NAMED)
    )
    assert plain.prompt_ids == wrapped.prompt_ids
    assert paths(json.loads(written(demo, fitting(having("schema"))))) == ["schema"]


DEFINED = {"$defs": {"A": having("a"), "B": having("b", n=ref("A"))}}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (having("a", b=having("c")), "a bc"),
        (having(x={"type": "array", "items": ref("B"), "maxItems": 1, "minItems": 1}), "xb xna"),
        ({"anyOf": [having("a"), having("a")]}, "a"),
        ({"allOf": [having("a"), having("b")]}, "a b"),
        ({"allOf": [having(x=having("a")), having(x=having("b"))]}, "xa xb"),
        (having(x={"allOf": [ref("A"), ref("B")]}, y=ref("A")), "xa xb xna ya"),
        (ref("B") | having("c", n=having("d")), "b na nd c"),
        (having("a") | {"anyOf": [having("b")]}, "a b"),
        (having("a") | {"allOf": [{"required": ["b"]}, {"properties": {"b": DIGIT}}]}, "a b"),
        (having(x=having("a")) | {"const": {"x": {"a": 1, "b": 2}}}, "xa xb"),
    ],
)
def test_an_object_gets_only_the_properties_that_are_listed(demo, schema, expected):
    value = json.loads(written(demo, fitting(schema | DEFINED)))
    jsonschema.validate(value, schema | DEFINED)
    assert paths(value) == expected.split()


@pytest.mark.parametrize(
    "others",
    [
        {"additionalProperties": True},
        {"additionalProperties": DIGIT},
        {"minProperties": 2},
        {"allOf": [{"additionalProperties": True}]},
    ],
)
def test_other_properties_are_written_where_the_schema_speaks_of_them(demo, others):
    assert ', "' in written(demo, fitting(FERRY | others), max_tokens=15)


def test_an_integer_ends_though_the_model_would_rather_go_on(demo):
    digits = Sampling(logit_bias={demo.tokenizer.encode("7")[0]: 100})
    text = written(demo, fitting(having(age={"type": "integer"})), sampling=digits)
    assert json.loads(text) == {"age": int("7" * 18)}


def test_a_recursive_schema_is_closed_at_every_depth():
    tree = closed({"properties": {"kids": {"items": {"$ref": "#"}}}})
    validator = jsonschema.Draft202012Validator(tree)
    assert validator.is_valid({"kids": [{"kids": [{}]}]})
    assert not validator.is_valid({"kids": [{"kids": [{"x": 1}]}]})


def test_choices_that_overlap_until_they_are_closed_are_refused(demo):
    either = {"oneOf": [having("a"), {"type": "object", "properties": {"b": DIGIT}}]}
    with pytest.raises(UsageError, match="oneOf"):
        written(demo, fitting(either))


def test_samples_and_later_jobs_compile_nothing(demo, monkeypatch):
    def job():
        sampling = Sampling(1, seed=1)
        return Job(demo, "Once", max_tokens=30, sampling=sampling, response_format=fitting(FERRY))

    first = job()
    monkeypatch.setattr(llguidance, "LLMatcher", None)
    jobs = [*first.samples(4), job()]
    list(generate(jobs))
    assert all(paths(json.loads(each.text)) == ["decks"] for each in jobs)
    assert jobs[0].text == jobs[-1].text


def test_a_grammar_that_the_budget_cannot_hold_is_not_compiled(demo, monkeypatch):
    Job(demo, "Once", response_format=fitting(FERRY))
    demo.set_budget(Budget(demo.sizes().min_budget + 10 * MB))
    monkeypatch.setattr(llguidance, "LLMatcher", None)
    large = {"properties": {str(number): {} for number in range(7000)}}
    with pytest.raises(BudgetError, match="schema would take"):
        Job(demo, "Once", response_format=fitting(large))


def test_without_llguidance_only_a_constraint_is_refused(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    asked = [Message("user", "Hi")]
    tools = [{"type": "function", "function": {"name": "now"}}]
    free = Job(demo, asked, tools=tools, max_tokens=2)
    list(generate(free))
    assert free.generated == 2
    for options in ({"tool_choice": "required"}, {"response_format": fitting(FERRY)}):
        with pytest.raises(UsageError, match="pip install llguidance"):
            Job(demo, asked, tools=tools, **options)


def test_replies_that_fill_their_shared_lexer_are_not_cut_short(demo, monkeypatch):
    monkeypatch.setattr("k3tui.generation.grammar._MAX_LEXER_STATES", 200)
    runs = fitting({"type": "string", "pattern": "^([qQ]{120}|[xX]{120}|[zZ]{120})$"})

    def text(letter):
        output = Job(demo, "Once", max_tokens=500, response_format=runs).slot.output
        logits = np.zeros(demo.config.vocabulary, np.float32)
        logits[demo.tokenizer.encode('"') + demo.tokenizer.encode(letter)] = 1
        while not output.finish_reason:
            output.advance(logits)
        return output.text.answer

    for letter in "qxz":
        assert text(letter) == f'"{letter * 120}"'


def test_an_object_may_have_a_thousand_optional_properties(demo):
    wide = {"type": "object", "properties": {f"p{number}": DIGIT for number in range(1000)}}
    assert written(demo, fitting(wide), max_tokens=4).startswith('{"p')
