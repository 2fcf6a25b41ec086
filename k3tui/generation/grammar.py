"""Compiles grammars with llguidance, within the memory budget, and once for all that share one."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from k3tui.chat.grammar import Grammar
from k3tui.chat.schema_rewrites import patterns_in
from k3tui.chat.schemas import Schema, SchemaError
from k3tui.errors import UsageError
from k3tui.model import Model
from k3tui.request.footprint import reserving
from k3tui.system import trim_heap
from k3tui.tokenizer import Tokenizer
from k3tui.units import MB

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The peak of importing llguidance and building its tokenizer, rounded up from K3's vocabulary.
_LIBRARY_BYTES = 8 * MB
_BYTES_PER_TOKEN = 220
_MAX_LEXER_STATES = 50_000  # each takes a kilobyte or so
_MAX_PARSER_ITEMS = 10_000  # at one position, where each optional property takes four
_MAX_GRAMMAR_LENGTH = 100_000
# The peak of compiling a grammar, for each of its characters and each of its schemas' members.
_BYTES_PER_CHARACTER = 350
_BYTES_PER_MEMBER = 8000
_MEMBER = re.compile(r'": (?:\{|true)')
_MAX_KEPT = 4  # grammars, since even a short one can take 10 MB
_MAX_CHECKED = 4096
_SPECIAL = b"\xff"  # begins a token that llguidance never takes for text

_ON_PATTERN = re.compile("regex parse error|in regex /")
_EXPLANATION = re.compile("^error: (.+)", re.MULTILINE)  # of a pattern that does not parse
_CURES = {  # by words of the reason
    "Unknown format": "Give it a pattern, or turn strict off.",
    "uniqueItems": "Use a list in place of a set.",
    "oneOf": "Use anyOf, or give each choice a required property with a constant of its own.",
}

_Result = TypeVar("_Result")


class _PatternError(SchemaError):
    """One of a schema's regular expressions is at fault."""


class _TokenizerAdapter:
    """A tokenizer as llguidance expects one. An extra id, past the model's, stands for the end."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = []
        for id_ in range(size + 1):
            control = id_ == size or id_ in ends or tokenizer.is_control(id_)
            text = b"" if control else tokenizer.token_bytes(id_)
            if not text or text.startswith(_SPECIAL):
                text = _SPECIAL + b"%d" % id_
            self.tokens.append(text)
        self.is_text = np.array([not token.startswith(_SPECIAL) for token in self.tokens[:size]])

    def __call__(self, text: str) -> list[int]:
        """The ids of forced text. There are none if the tokenizer would alter it."""
        ids = [self.eos_token_id]  # so that it is not taken for a text's start, and given a space
        self._tokenizer.extend(ids, [text])
        del ids[0]
        known = all(id_ < self.eos_token_id and self.is_text[id_] for id_ in ids)
        return ids if known and self._tokenizer.decode(ids) == text else []


class CompiledGrammar:
    """A grammar that replies share. Each follows it with a Matcher of its own."""

    def __init__(self, compile_: Callable[[], "LLMatcher"]) -> None:
        self._compile = compile_
        self.start = compile_()  # from here on it is only copied
        self.first_mask = _mask_of(self.start)

    def recompile(self) -> None:
        self.start = self._compile()


class Matcher:
    """Follows one reply through a grammar.

    llguidance's copies of a matcher share one lexer, whose states are limited, and all fail once it
    is full. So a reply has `failed` only if it also fails on a lexer that no other has used.
    """

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._copy = grammar.start.deep_copy()
        self._ids: list[int] = []
        self.failed = False

    def push(self, id_: int) -> None:
        self._attempt(lambda matcher: matcher.consume_token(id_))
        self._ids.append(id_)

    def mask(self) -> NDArray[np.bool_]:
        """For each id, and last for the end, whether it may come next."""
        return self._attempt(_mask_of)

    def forced_ids(self) -> list[int]:
        """The next ids, as far as the grammar leaves no choice."""
        return self._copy.compute_ff_tokens()

    def _attempt(self, step: Callable[["LLMatcher"], _Result]) -> _Result:
        result = step(self._copy)
        for recompile in (False, True):  # another reply may have done so already
            if self.failed or not self._copy.is_error():
                return result
            if recompile:
                self._grammar.recompile()
            self._copy = self._grammar.start.deep_copy()
            self._copy.consume_tokens(self._ids)
            result = step(self._copy)
        self.failed = self._copy.is_error()
        return result


def _mask_of(matcher: "LLMatcher") -> NDArray[np.bool_]:
    mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    if matcher.is_error():
        mask[:] = False
    return mask


class Compiler:
    """Compiles grammars for the vocabulary of one model, and keeps the latest. Any thread may.

    It is given that model with each call, since a reference to it would keep it alive.
    """

    def __init__(self, model: Model) -> None:
        if not find_spec("llguidance"):
            raise UsageError(
                "A response format, or a tool call that is required, limited or strict, needs the "
                "llguidance package, which is not installed. Install it where k3tui is, with "
                "`pip install llguidance`, or take that out of the request."
            )
        self.tokenizer = model.need_tokenizer()
        size = model.config.vocabulary
        with reserving(
            model, _LIBRARY_BYTES + size * _BYTES_PER_TOKEN, "An index of the vocabulary"
        ):
            import llguidance

            adapter = _TokenizerAdapter(self.tokenizer, size, model.stop_ids)
            self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter), slices=[])
        self.is_text = adapter.is_text
        adapter.tokens.clear()
        trim_heap()
        self._lock = threading.Lock()
        self._kept: dict[str, CompiledGrammar] = {}  # by their text, from the least recently used
        self._checked: set[bytes] = set()  # the hashes of schemas that are known to compile

    def compile(self, model: Model, lark: str, subject: str) -> CompiledGrammar:
        """The grammar with this text, which any error calls `subject`."""
        with self._lock:
            compiled = self._kept.pop(lark, None)
            if not compiled:
                self._make_room(len(lark))
                compiled = self._compile(model, lark, subject)
            self._kept[lark] = compiled
            return compiled

    def check(self, model: Model, schema: Schema, subject: str) -> None:
        """Refuses a schema that llguidance cannot enforce exactly."""
        lark = self._lark_of(schema)
        digest = hashlib.sha256(lark.encode()).digest()
        if digest in self._checked:
            return
        number = next(_rounded_constants(schema), None)
        if number is not None:
            raise SchemaError(f"{subject} cannot be enforced: {number} is too large. Use a string.")
        with self._lock:
            self._make_room(len(lark))
            try:
                self._compile(model, lark, subject)
            except _PatternError:  # llguidance does not say which, or spells it in its own way
                for pattern in patterns_in(schema):
                    alone = self._lark_of({"type": "string", "pattern": pattern})
                    self._compile(model, alone, f"{subject} has the pattern {pattern[:200]}, which")
                raise
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            self._checked.add(digest)

    def _lark_of(self, schema: Schema) -> str:
        grammar = Grammar(self.tokenizer)
        return grammar.lark(grammar.json(schema))

    def _make_room(self, length: int) -> None:
        """Drops grammars until, with a new one, they are no longer than one grammar may be."""
        kept = self._kept
        while kept and (
            len(kept) >= _MAX_KEPT or sum(map(len, kept)) + length > _MAX_GRAMMAR_LENGTH
        ):
            del kept[next(iter(kept))]

    def _compile(self, model: Model, lark: str, subject: str) -> CompiledGrammar:
        from llguidance import LLMatcher, LLParserLimits

        if len(lark) > _MAX_GRAMMAR_LENGTH:
            raise SchemaError(
                f"{subject} is over the limit of {_MAX_GRAMMAR_LENGTH:,} characters. Shorten it."
            )
        limits = LLParserLimits(
            max_lexer_states=_MAX_LEXER_STATES,
            max_items_in_row=_MAX_PARSER_ITEMS,
            verbose_errors=False,
        )
        peak = len(lark) * _BYTES_PER_CHARACTER + len(_MEMBER.findall(lark)) * _BYTES_PER_MEMBER
        with reserving(model, peak, subject):
            compiled = CompiledGrammar(
                partial(LLMatcher, self._tokens, lark, log_level=0, limits=limits)
            )
        matcher = compiled.start
        faults = [
            fault for fault in (matcher.get_error(), *matcher.get_grammar_warnings()) if fault
        ]
        if faults:
            raise _refusal(subject, faults[0])
        return compiled


def _refusal(subject: str, fault: str) -> SchemaError:
    """The error for one of llguidance's messages, which go on to quote the grammar."""
    first_line = fault.splitlines()[0]
    reason = first_line.rpartition("JSON schema: ")[2].partition(". Enable")[0]
    kind = _PatternError if _ON_PATTERN.search(reason) else SchemaError
    explained = _EXPLANATION.search(fault)
    if kind is _PatternError and explained:
        reason = explained[1]
    cure = next((cure for words, cure in _CURES.items() if words in reason), "Simplify it.")
    return kind(f"{subject} cannot be enforced: {reason[:300]}.", cure)


def _rounded_constants(value: Any, constant: bool = False) -> Iterator[int]:
    """The integer constants in a schema that llguidance would round to the nearest double."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _rounded_constants(item, constant or key in ("const", "enum"))
    elif isinstance(value, list):
        for item in value:
            yield from _rounded_constants(item, constant)
    elif constant and isinstance(value, int) and abs(value) > 1 << 53:
        yield value


_compilers: WeakKeyDictionary[Model, Compiler] = WeakKeyDictionary()
_compilers_lock = threading.Lock()


def compiler_of(model: Model) -> Compiler:
    with _compilers_lock:
        if model not in _compilers:
            _compilers[model] = Compiler(model)
        return _compilers[model]
