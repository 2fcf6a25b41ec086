"""A chat template cannot take much more memory than its messages."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from k3tui.chat.clock import Clock
from k3tui.chat.formats.template.sandbox import render
from k3tui.errors import ModelError

# A long string, and a small list whose text is 90 MB. A template that works makes about as much.
VALUES = "{% set s = 'a' * 900000 %}{% set many = [[s] * 10] * 10 %}"
WIDE = 90_000_000
EXPRESSIONS = [
    f"'a' | center(width={WIDE})",
    f"'a' | center(*[{WIDE}])",
    f"'a' | center(**{{'width': {WIDE}}})",
    f"['a'] | map('center', width={WIDE}) | list",
    "('a\\n' * 100) | indent(width=s)",
    "('a\\n' * 100) | indent(900000)",
    f"[1] | batch(linecount={WIDE // 8}, fill_with=0) | list",
    "[1] | slice(slices=900000) | list",
    "range(100) | join(d=s)",
    "range(100) | map('string') | join(s)",
    "many[0] | map('default') | map('center', 1) | join",
    "s | replace('a', new='b' * 100)",
    "('a ' * 100) | wordwrap(1, wrapstring=s)",
    "('www.a.org ' * 100) | urlize(target=s)",
    f"'%{WIDE}d' | format(1)",
    "('%(a)s' * 100) | format(a=s)",
    "range(100) | list | tojson(indent=900000)",
    "range(100) | list | tojson(separators=(s, ':'))",
    f"1 | tojson(indent={WIDE})",
    "{s: range(100) | list} | pprint",
    f"1.5 | round(precision={WIDE}, method='ceil')",
    "('模' * 900000) | list",
    "range(100) | map('string') | map('center', 900000) | list | length",
    *(f"many | {name}" for name in ("string", "tojson", "upper", "e", "trim", "join")),
    *(f"'a'.{name}({WIDE})" for name in ("center", "ljust", "rjust", "zfill")),
    f"('a' | safe).center({WIDE})",
    f"'a'.encode().center({WIDE})",
    "('\\t' * 100).expandtabs(tabsize=900000)",
    "s.join(['a'] * 100)",
    "s.replace('a', 'b' * 100)",
    "s.translate({97: 'b' * 100})",
    "('模 ' * 450000).split()",
    f"(1).to_bytes(length={WIDE}, byteorder='big')",
    f"'{{:{WIDE}}}'.format(1)",
    "'{:{}{}}'.format(1, 9000, 1000)",
    "('{a}' * 100).format_map({'a': s})",
    f"'%{WIDE}d' % 1",
    f"'%.{WIDE}f' % 1",
    f"'%*d' % ({WIDE}, 1)",
    f"'%{WIDE}d' is odd",
    "'%s' % [many]",
    "many",
    "many ~ ''",
    "many is lower",
    "{}[many].a",
    "namespace(a=many)",
    "raise_exception(many)",
    " ~ ".join(["s"] * 100),
    " + ".join(["s"] * 100),
    f"[{', '.join(['s[1:]'] * 100)}] | length",
    "range(2 ** 9000, 2 ** 9000 + 90000) | list",
    "lipsum(n=900000)",
    "strftime_now('%999Y' * 90000)",
]
HUNDRED = "{% for i in range(100) %}BODY{% endfor %}"
STATEMENTS = [
    "{% set text %}" + HUNDRED.replace("BODY", "{{ s }}") + "{% endset %}",
    "{% filter length %}" + HUNDRED.replace("BODY", "{{ s }}") + "{% endfilter %}",
    "{% macro m() %}" + HUNDRED.replace("BODY", "{{ s ~ i }}") + "{% endmacro %}{{ m() | length }}",
    "{% macro m(text, n) %}{{ m(s ~ n, n - 1) if n }}{% endmacro %}{{ m(s, 100) }}",
    "{% set n = namespace(a=0) %}" + HUNDRED.replace("BODY", "{% set n.a = [n.a, s ~ i] %}"),
    "".join(f"{{% set v{n} = s ~ {n} %}}" for n in range(100)),
]


def run(template, messages=()):
    variables = {"tools": None, "strftime_now": Clock().strftime_now}
    return render(template, list(messages), variables)


@pytest.mark.parametrize(
    "template", [*(f"{{{{ {e} }}}}" for e in EXPRESSIONS), *STATEMENTS], ids=lambda text: text[:60]
)
def test_a_large_value_is_refused_before_it_is_made(template):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="far more text"):
            run(VALUES + template)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 25_000_000


def test_the_checks_change_no_result():
    template = """{% set a, b = 'x-y'.split('-') %}{% macro m(v) %}<{{ v }}>{% endmacro %}
        {{ a | center(width=5) ~ m(b) ~ [1, (2, 3), {'k': none}][1:] ~ missing ~ -2 ** 3 % 5 }}
        {{ '%3d %s (20240101)' % (1, a) }} {{ '%(n)s' | format(n=1) }} {{ '{:>{}}'.format(a, 3) }}
        {{ [a, b] | map('upper') | join(', ') }} {{ '+'.join([a, b] | reverse) }} {{ 3 is odd }}
        {{ 'a\nb' | indent(2, first=true) | replace('a', 'c') }} {{ '{k}'.format_map({'k': 1}) }}
        {% for n in range(5) | batch(2, 0) %}{{ loop.cycle(a, b) }}{{ n | sum }}{% endfor %}
        {% filter upper %}{{ {'k': [1]} | pprint }}{% endfilter %} {{ 1.26 | round(1) }}
        {% autoescape true %}<{{ m(a) ~ '<' ~ (('<' + a) | safe) }}{% endautoescape %}"""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert run(template) == jinja.from_string(template).render()


def test_text_that_is_built_a_line_at_a_time_counts_once():
    template = (
        "{% set n = namespace(text='') %}{% for line in messages[0].content.splitlines(true) %}"
        "{% set n.text = n.text ~ line %}{% endfor %}{{ n.text }}"
    )
    content = ("a" * 99 + "\n") * 2000
    assert run(template, [{"content": content}]) == content
