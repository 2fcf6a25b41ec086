"""Constrained decoding: response formats and forced tool calls."""

import json
import shutil
from contextlib import ExitStack

import jsonschema
import numpy as np
import pytest
from chat_formats import VOCABULARIES, small_model
from helpers import DATA, DEMO, Outcome

from k3tui import Budget, Chat, Job, Message, Model, Sampling, Sweep, Token, generate
from k3tui.errors import BudgetError, UsageError
from k3tui.request.prompt import default_stop_ids
from k3tui.tokenizer import Tokenizer
from k3tui.units import MB

PERSON = {
    "type": "object",
    "properties": {
        "full name": {"type": "string", "maxLength": 6},
        "age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["très calme", "<think><|close|>"]},
        "pets": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["full name", "age_in_years", "mood"],
    "additionalProperties": False,
}
ASKED = [Message("user", "Who?")]


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def job_of(model, prompt=ASKED, schema=PERSON, seed=1, temperature=1, **options):
    defaults = {"max_tokens": 400, "response_format": schema and fitting(schema)}
    if not isinstance(prompt, str):
        defaults["thinking_budget"] = 3
    return Job(model, prompt, sampling=Sampling(temperature, seed=seed), **defaults | options)


def run(*args, **options):
    job = job_of(*args, **options)
    list(generate(job))
    return job


def check(job, schema=PERSON, prefix=""):
    assert job.finish_reason == "stop"
    jsonschema.validate(json.loads(prefix + job.text), schema)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with ExitStack() as stack:
        opened = {"demo": stack.enter_context(Model(DEMO))}
        for name in ("thinking", "pieces", "headers"):
            folder = tmp_path_factory.mktemp(name) / "model"
            opened[name] = stack.enter_context(small_model(DATA / "text" / name, folder))
        yield opened


@pytest.fixture(params=["demo", "thinking", "pieces", "headers"])
def model(request, models):
    return models[request.param]


@pytest.fixture(params=["demo", "thinking"])
def thinker(request, models):
    return models[request.param]


def test_a_completion_and_a_chat_fit_the_schema(model):
    for seed in range(2):
        plain = run(model, "Who? ", seed=seed)
        check(plain)
        assert not any(map(model.tokenizer.is_control, plain.generated_ids))
        check(run(model, seed=seed))


@pytest.mark.parametrize(
    "schema", [{"type": "integer", "maximum": 99, "minimum": 0}, {"const": "é"}]
)
def test_a_value_with_no_closing_bracket_ends_too(model, schema):
    check(run(model, "Count: ", schema), schema)


def test_any_object_will_do_for_json_object(models):
    model = models["thinking"]
    hurry = Sampling(logit_bias={model.tokenizer.encode("}")[0]: 100})
    job = Job(model, "Go", max_tokens=50, sampling=hurry, response_format={"type": "json_object"})
    list(generate(job))
    assert (job.text, job.finish_reason) == ("{}", "stop")


def test_reasoning_is_free_but_cannot_end_the_reply(thinker):
    eager = dict.fromkeys(thinker.tokenizer.end_ids, 100)
    opener = thinker.tokenizer.control("<think>")
    if opener is not None:
        eager[opener] = 100
    sampling = Sampling(1, seed=3, logit_bias=eager)
    job = Job(thinker, ASKED, max_tokens=200, sampling=sampling, response_format=fitting(PERSON))
    for _ in generate(job):
        if job.slot.output.text.reasoning_tokens >= 5:
            job.answer_now()
    check(job)
    assert job.reasoning


def test_no_thinking_goes_straight_to_the_json(thinker):
    job = run(thinker, chat=Chat(False, None))
    check(job)
    assert not job.reasoning


def test_an_assistant_prefix_is_the_start_of_the_json_or_is_refused(model):
    start = '{"full name": "Jo'
    check(run(model, [*ASKED, Message("assistant", start)]), prefix=start)
    check(run(model, [*ASKED, Message("assistant", "true")], {"type": "boolean"}), {}, "true")
    with pytest.raises(UsageError, match="no start of the JSON"):
        job_of(model, [*ASKED, Message("assistant", "Sure! ")])


def test_forced_tokens_share_a_sweep_and_nothing_changes_the_output(thinker):
    expected = Outcome(thinker, job=job_of(thinker))
    assert len(expected.sweeps) < len(expected.ids) / 2
    for logprobs, loop in [
        (None, {"chunk": 2}),
        (None, {"drafts": 7}),
        (1, {}),
        (1, {"drafts": 7}),
    ]:
        other = Outcome(thinker, job=job_of(thinker, logprobs=logprobs), **loop)
        assert (other.ids, other.job.logits_hash) == (expected.ids, expected.job.logits_hash)
        assert other.bits[: len(expected.bits)] == expected.bits


def test_scores_are_those_of_the_unmasked_logits(thinker):
    job = run(thinker, "Who? ", logprobs=2)
    free = Job(thinker, job.ids, max_tokens=0, logprobs=2)
    list(generate(free))
    assert job.generated_scores == free.prompt_scores[-job.generated :]


def test_tokens_that_are_scored_are_drafted_when_forced(thinker, monkeypatch):
    monkeypatch.setattr("k3tui.scheduler.speculative.Speculator._cost", lambda *_: 1)
    job = job_of(thinker, "Who? ", logprobs=0)
    sweeps = [event for event in generate(job) if isinstance(event, Sweep)]
    assert len(sweeps) < job.generated / 2


def test_max_tokens_holds_inside_forced_text(thinker):
    whole, cut = run(thinker, "Who? "), run(thinker, "Who? ", max_tokens=3)
    assert (cut.generated_ids, cut.finish_reason) == (whole.generated_ids[:3], "length")


def test_a_job_resumes_from_any_token(thinker, tmp_path):
    job, paths = job_of(thinker, logprobs=0, state=thinker.new_state()), []
    for event in generate(job, drafts=0):
        if isinstance(event, Token) and job.unfinished and job.generated % 9 == 2:
            path = tmp_path / f"{job.generated}.state"
            job.save(path)
            paths.append(path)
    assert len(paths) > 3
    for path in paths:
        resumed = Job.resume(thinker, thinker.load_state(path))
        list(generate(resumed))
        assert (resumed.ids, resumed.text) == (job.ids, job.text)


def test_samples_each_keep_to_the_schema(thinker):
    jobs = job_of(thinker).samples(3)
    list(generate(jobs))
    for seed, job in enumerate(jobs, 1):
        check(job)
        assert job.ids == run(thinker, seed=seed).ids


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"items": {"pattern": r"^(?=.*\d)\w{4}$"}}, r"\\d\)\\w\{4\}\$, which cannot.*look-ahead"),
        ({"patternProperties": {r"(a)\1": {}}}, r"\(a\)\\1, which cannot.*backreferences"),
        ({"properties": {"a": {}}, "propertyNames": {"maxLength": 3}}, "propertyNames"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "strin"}, "strin"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"enum": [1, 2**53 + 1]}, "9007199254740993"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_by_name(models, tmp_path, schema, named):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(UsageError, match=named):
        job_of(models["demo"], schema=schema)


def test_the_flag_reads_a_schema_and_protects_its_file(cli, result, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(PERSON))
    flags = [DEMO, "--prompt", "Who?", "--json-schema", path]
    ended = cli("run", *flags, "--gen", 200)
    jsonschema.validate(json.loads(ended.out), PERSON)
    assert cli("run", *flags, "--out", path).status == 2
    assert json.loads(path.read_text()) == PERSON
    path.write_text("[]")
    assert "schema.json: The schema is []" in cli("run", *flags).err


def test_a_chat_goes_on_after_the_json(thinker):
    first = run(thinker, state=thinker.new_state())
    second = run(thinker, [Message("user", "And?")], state=first.state)
    check(second)
    assert first.text in thinker.tokenizer.decode(second.ids[: len(second.prompt)])


def test_a_budget_too_small_for_the_vocabulary_is_refused(demo, monkeypatch):
    demo.set_budget(Budget(demo.sizes().min_budget + 100 * MB))
    monkeypatch.setattr("k3tui.generation.grammar._BYTES_PER_TOKEN", MB)
    job_of(demo, schema=None)
    with pytest.raises(BudgetError, match="vocabulary would take"):
        job_of(demo)


# ---- Calls ----

SHORT = {"type": "string", "maxLength": 4}
PLACE = {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
TYPED = {
    "type": "object",
    "$defs": {"place": {"type": "object"} | PLACE, "unit": {"type": "string", "enum": ["C", "CF"]}},
    "properties": {
        'a "city" & more': SHORT,
        "note": {"anyOf": [SHORT, {"type": "null"}], "default": None},
        "days": {"type": ["integer", "boolean"], "minimum": 1, "maximum": 20},
        "unit": {"$ref": "#/$defs/unit"},
        "mixed": {"enum": ["1", "", "\x7f\n", 1.5, None, [1]]},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
    },
    "required": ['a "city" & more', "note", "days", "unit", "mixed"],
    "additionalProperties": False,
}
PATTERNED = {
    "properties": {"code": {"type": "string", "pattern": "^[A-Z]{3}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
FUNCTIONS = {"get": TYPED, "get_code": PATTERNED, "now": None}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in FUNCTIONS.items()
]
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
TEMPLATED = {
    "hermes": f"<tool_call>\n{CALL.replace('KEY', 'arguments')}\n</tool_call>",
    "json": CALL.replace("KEY", "parameters"),
}
_SLOW = ["harmony", "tags", "listed", "tagged in letters", "described with tokens"]


CALLERS = ["k3", "linear", "ling", "hermes", "json", "described"]
SLOW_CALLERS = [pytest.param(name, marks=pytest.mark.slow) for name in _SLOW]


@pytest.fixture(scope="module", params=[*CALLERS, *SLOW_CALLERS])
def caller(request, tmp_path_factory):
    """A model for each syntax of call. Its weights are random, so only the grammar makes one."""
    folder = tmp_path_factory.mktemp("caller")
    changes = {}
    if request.param in TEMPLATED:
        for path in (DATA / "text/thinking").glob("tok*"):
            shutil.copyfile(path, folder / path.name)
        call = TEMPLATED[request.param]
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CALL", call))
        description = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
        tokenizer = Tokenizer(folder)
        if "</tool_call>" not in tokenizer.controls:
            added = description["added_tokens"]
            added.append(added[-1] | {"id": len(tokenizer), "content": "</tool_call>"})
        (folder / "tokenizer.json").write_text(json.dumps(description))
    else:
        VOCABULARIES[request.param](folder)
    if request.param == "harmony":
        changes["eos_token_id"] = Tokenizer(folder).control("<|return|>")
    with small_model(folder, folder / "model", **changes) as opened:
        yield opened


def check_calls(job):
    assert job.finish_reason == "tool_calls" and job.tool_calls and not job.text
    for call in job.tool_calls:
        jsonschema.validate(json.loads(call.arguments), FUNCTIONS[call.name] or {"const": {}})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_named_function_is_called_once_and_properly(caller, name):
    choice = {"type": "function", "function": {"name": name}}
    for seed in range(3):
        job = run(caller, schema=None, seed=seed, tools=TOOLS, tool_choice=choice)
        check_calls(job)
        assert [call.name for call in job.tool_calls] == [name]


@pytest.mark.parametrize("parallel", [True, False])
def test_a_call_can_be_required(caller, parallel):
    options = {"tool_choice": "required", "parallel_tool_calls": parallel, "max_tokens": 2000}
    for seed in range(4):
        job = run(caller, schema=None, seed=seed, tools=TOOLS, **options)
        check_calls(job)
        assert parallel or len(job.tool_calls) == 1


def test_with_tools_and_a_format_either_may_come(caller):
    schema = {"type": "object", "additionalProperties": False, "required": ["name"]}
    schema |= {"properties": {"name": {"const": "Jo"}}}  # which begins as a bare call does
    count = 30 if "<|channel|>" in caller.tokenizer.controls else 12  # most headers are a call's
    options = {"tools": TOOLS[2:], "parallel_tool_calls": False, "temperature": 100}
    jobs = job_of(caller, schema=schema, **options).samples(count)
    list(generate(jobs))
    for job in jobs:
        if job.tool_calls:
            check_calls(job)
        else:
            check(job, schema)
    assert {job.finish_reason for job in jobs} == {"stop", "tool_calls"}
    check(run(caller, schema=schema, tools=TOOLS, tool_choice="none"), schema)


@pytest.mark.parametrize(
    ("schema", "named"), [({"not": {}}, '"not"'), ({"type": "array"}, "array")]
)
def test_a_tool_whose_schema_cannot_be_kept_is_named(models, schema, named):
    tool = {"type": "function", "function": {"name": "odd", "parameters": schema}}
    with pytest.raises(UsageError, match=f"tool 'odd'.*{named}"):
        job_of(models["demo"], schema=None, tools=[tool], tool_choice="required")


# ---- Strict tools, which the model may call or not ----

STRICT = {"type": "function", "function": {"name": "go", "strict": True, "parameters": PLACE}}
LOOSE = {"type": "function", "function": {"name": "say", "parameters": {"not": {}}}}


def forced_reply(caller, name, arguments):
    """The ids of a reply with a call, as the model's format writes it in a chat's history."""
    asked = job_of(caller, schema=None, tools=[STRICT, LOOSE], chat=Chat(False, None)).prompt
    reply = Message("assistant", "", tool_calls=[(name, arguments, "a")])
    ids = asked.format.encode_chat([*ASKED, reply, Message("tool", "", tool_call_id="a")]).ids
    ids = ids[len(asked) :]
    ends = default_stop_ids(caller, None)
    return ids[: next(n for n, id_ in enumerate(ids, 1) if id_ in ends)]


def steered(caller, wanted, tools=(STRICT, LOOSE), **options):
    """A job whose model writes the `wanted` ids while it can, and then closes what it can."""
    options = {"tools": tools, "chat": Chat(False, None), "max_tokens": 300} | options
    job = Job(caller, ASKED, **options)
    output = job.slot.output
    while job.unfinished:
        logits = np.zeros(caller.config.vocabulary, np.float32)
        logits[list(caller.stop_ids)] = 1
        if job.generated_ids == wanted[: job.generated]:
            logits[wanted[job.generated : job.generated + 1]] = 2
        output.advance(logits)
    return job


def calls_of(job):
    return [(call.name, json.loads(call.arguments)) for call in job.tool_calls]


def test_a_strict_tool_is_held_to_its_schema_once_the_model_calls(caller):
    relaxed = [STRICT | {"function": STRICT["function"] | {"strict": False}}, LOOSE]
    for arguments in ('{"x": "one"}', "{}", '{"x": 1, "y": 2}'):
        wanted = forced_reply(caller, "go", arguments)
        assert calls_of(steered(caller, wanted, relaxed)) == [("go", json.loads(arguments))]
        held = calls_of(steered(caller, wanted))
        assert held and all(call in (("go", {"x": 1}), ("go", {"x": 2})) for call in held)
    undeclared = steered(caller, forced_reply(caller, "run", "{}"), [STRICT])
    assert {call.name for call in undeclared.tool_calls} <= {"go"}


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_as_it_was(caller):
    tools = [{"type": "function", "function": {"name": name}} for name in ("go", "say", "now")]

    def reply(wanted, choice):
        return steered(caller, wanted, tools, tool_choice=choice)

    listed, unlisted = (forced_reply(caller, name, "{}") for name in ("go", "say"))
    text = caller.tokenizer.encode("No call.")
    free = reply(unlisted, "auto")
    assert calls_of(free) == [("say", {})]
    for mode in ("auto", "required"):
        choice = allowing(mode, "go", "now")
        assert calls_of(reply(listed, choice)) == [("go", {})]
        held = reply(unlisted, choice)
        assert "say" not in dict(calls_of(held)) and held.prompt_ids == free.prompt_ids
        assert bool(reply(text, choice).tool_calls) == (mode == "required")


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        (allowing("auto", "get", "goo"), "'goo', which is not in tools"),
        (allowing("auto"), "allowed_tools"),
        (allowing("sometimes", "get"), "allowed_tools"),
        ({"type": "allowed_tools"}, "allowed_tools"),
    ],
)
def test_allowed_tools_are_checked(models, choice, said):
    with pytest.raises(UsageError, match=said):
        job_of(models["demo"], schema=None, tools=TOOLS, tool_choice=choice)


def test_beside_a_strict_tool_text_and_other_calls_are_free(caller):
    arguments = {"any": "text", "n": [1]}
    job = steered(caller, forced_reply(caller, "say", json.dumps(arguments)))
    assert (calls_of(job), job.finish_reason) == ([("say", arguments)], "tool_calls")
    for text in ("No {call}.", '{"name": "Jo", "parameters": 3} or so'):
        job = steered(caller, caller.tokenizer.encode(text))
        assert (job.text, job.finish_reason) == (text, "stop")


@pytest.mark.parametrize("caller", CALLERS, indirect=True)
def test_a_reply_that_an_earlier_release_did_not_constrain_goes_on(caller):
    def restored(ids, **options):
        job = Job(caller, ASKED, chat=Chat(False, None), max_tokens=300, **options)
        job.slot.output.restore(ids, job.slot.output.scores, "")
        job.slot.output.finish_if_over()
        return job

    encode = caller.tokenizer.encode
    unlisted = fitting({"properties": PLACE["properties"], "type": "object"})
    assert restored(encode('{"x": 1, "y'), response_format=unlisted).unfinished
    assert restored(encode('"Mar'), response_format=fitting({"schema": unlisted})).unfinished
    wrong_call = forced_reply(caller, "go", '{"x": "one", "y": "a long way to go yet"}')
    assert restored(wrong_call[: len(wrong_call) * 3 // 4], tools=[STRICT, LOOSE]).unfinished


@pytest.mark.parametrize(("others", "kept"), [({}, False), ({"additionalProperties": True}, True)])
def test_a_tool_gets_unlisted_arguments_only_if_its_schema_says_so(caller, others, kept):
    listed = {"properties": {"x": {"type": "object", "properties": {"y": {"const": 1}}}}}
    wrapped = {"name": "go", "schema": listed | others}
    tool = STRICT | {"function": STRICT["function"] | {"parameters": wrapped}}

    def first_call(arguments):
        job = steered(caller, forced_reply(caller, "go", arguments), [tool], max_tokens=150)
        return calls_of(job)[0][1]

    if not kept:
        assert first_call('{"x": {"y": 1, "z": 2}}')["x"] == {"y": 1}
    assert ("z" in first_call('{"x": {}, "z": 2}')) == kept


@pytest.mark.parametrize("caller", ["k3", "ling", "tags"], indirect=True)
def test_a_strict_call_inside_reasoning_outlasts_the_thinking_budget(caller):
    call = forced_reply(caller, "go", '{"x": "one"}')
    form = job_of(caller, schema=None, tools=[STRICT]).prompt.format
    opening = next(n for n in range(len(call)) if form.opens_call(call[: n + 1]))
    wanted = caller.tokenizer.encode("Hm") + call[opening:]
    budget = len(caller.tokenizer.encode("Hm")) + 1
    job = steered(caller, wanted, [STRICT], chat=Chat(), thinking_budget=budget)
    assert job.reasoning == "Hm" and calls_of(job)[0] in (("go", {"x": 1}), ("go", {"x": 2}))


TEXT = {"type": "string"}
NUMBERS = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize("caller", ["tags"], indirect=True)
@pytest.mark.parametrize(
    ("rules", "fits", "misfits"),
    [
        (TEXT, "\n a </parameter> b\n</function>\n\n", None),
        ({"type": ["boolean", "null"]}, "None", "none"),
        ({"anyOf": [TEXT, NUMBERS]}, "[1, 2]", '["a"]'),
        ({"oneOf": [NUMBERS, {"const": 3}]}, "3", "4"),
        ({"description": "Anything"}, "bare words", None),
        (TEXT | {"pattern": r"^a/\d+$"}, "a/12", "a/\u0663"),
        (TEXT | {"pattern": "b+", "maxLength": 3}, "abc", "abcd"),
        (TEXT | {"format": "ends", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]}, "a-z", "a-b"),
        (TEXT | {"format": "date-time"}, "2031-03-31T23:59:00Z", "2031-04-31T23:59:00Z"),
        (TEXT | {"format": "uri"}, "https://example.org/a?b=%20", "a b"),
        (TEXT | {"format": "email"}, "jo.b+1@example.org", "jo"),
    ],
)
def test_a_strict_value_in_tags_is_written_bare_and_only_if_it_fits(caller, rules, fits, misfits):
    schema = {"properties": {"x": rules}, "required": ["x"]}
    tool = STRICT | {"function": STRICT["function"] | {"parameters": schema}}

    def is_allowed(value):
        wanted = forced_reply(caller, "go", json.dumps({"x": value}))
        return steered(caller, wanted, [tool], max_tokens=len(wanted)).generated_ids == wanted

    assert is_allowed(fits)
    assert not (misfits and is_allowed(misfits))


THOUGHT = "<|channel|>analysis<|message|>Not {JSON}<|end|>"


@pytest.mark.parametrize("caller", ["harmony"], indirect=True)
@pytest.mark.parametrize(
    "header",
    [
        "<|start|>assistant<|channel|>commentary to=functions.go <|constrain|>json",
        "<|channel|>commentary to=functions.go <|constrain|>json",
        " to=functions.go<|channel|>commentary <|constrain|>json",
    ],
)
def test_no_harmony_header_leads_round_a_strict_schema(caller, header):
    text = THOUGHT + header + '<|message|>{"x": "one"}<|call|>'
    job = steered(caller, caller.tokenizer.encode(text, allow_control=True))
    assert job.reasoning == "Not {JSON}" and calls_of(job) in ([("go", {"x": x})] for x in (1, 2))


@pytest.mark.parametrize("caller", ["harmony"], indirect=True)
@pytest.mark.parametrize("header", ["final", "final <|constrain|>json"])
def test_a_schema_binds_only_the_text_of_harmony_s_final_message(caller, header):
    text = f'{THOUGHT}<|start|>assistant<|channel|>{header}<|message|>{{"x": "one"}}<|return|>'
    wanted = caller.tokenizer.encode(text, allow_control=True)
    schema = {"type": "object"} | PLACE
    job = steered(caller, wanted, (), response_format=fitting(schema))
    check(job, schema)
    assert caller.tokenizer.decode(job.generated_ids).startswith(text.partition('"one')[0])
