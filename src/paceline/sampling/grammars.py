"""Schemas, grammars and regular expressions, in llguidance's terms."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark
from llguidance import gbnf_to_lark as gbnf

from paceline.errors import OptionError
from paceline.options.constraints import ConstraintOptions

# Enough for indented JSON. With no bound, a weak model can go on with spaces for ever.
_JSON_SPACE = r"[ \t]{1,2}|\n{1,2}[ \t]{0,24}"
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_JOINS = {"anyOf", "oneOf", "$ref", "minProperties"}
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


class Grammar(NamedTuple):
    origin: str
    """The option to blame if it is faulty."""
    lark: str
    inner: "Grammar | None" = None
    """What `lark` calls `@inner`."""
    unenforced: tuple[str, ...] = ()
    """The keywords of its schemas that it does not enforce, each with its path."""

    def serialized(self) -> str:
        grammars = [{"name": "outer", "lark_grammar": self.lark}]
        if self.inner:
            grammars.append({"name": "inner", "lark_grammar": self.inner.lark})
        return json.dumps({"grammars": grammars})


def json_rule(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """A lenient rule passes over the keywords that it cannot enforce."""
    settings = {"whitespace_pattern": _JSON_SPACE, "coerce_one_of": True, "lenient": lenient}
    return "%json " + json.dumps({**_closed(schema), "x-guidance": settings}, allow_nan=False)


def map_schemas(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Change a schema and all those in it."""
    if isinstance(schema, list):
        return [map_schemas(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    changed = change(dict(schema))
    for key, value in changed.items():
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            changed[key] = {name: map_schemas(each, change) for name, each in value.items()}
        elif key in _SCHEMAS:
            changed[key] = map_schemas(value, change)
    return changed


def _closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """As in llama.cpp, an object that lists properties has no others unless it says so. Where
    several schemas describe one object, that could rule out every value."""
    is_combined = False

    def close(part: dict[str, Any]) -> dict[str, Any]:
        nonlocal is_combined
        properties, required = part.get("properties"), part.get("required", [])
        is_combined |= "allOf" in part or (properties is not None and bool(_JOINS & part.keys()))
        is_listed = isinstance(properties, Mapping) and isinstance(required, list)
        if is_listed and all(str(key) in part["properties"] for key in required):
            part.setdefault("additionalProperties", False)
        return part

    closed: Mapping[str, Any] = map_schemas(schema, close)
    return schema if is_combined else closed


def fault_of(grammar: Grammar) -> str | None:
    is_faulty, messages = LLMatcher.validate_grammar_with_warnings(grammar.serialized())
    return first_line(messages[0]) if is_faulty else None


def first_line(error: str) -> str:
    """Without the excerpt of a grammar that the user may not have written, or a place in it."""
    line = (error.splitlines() or ["it is faulty"])[0]
    return re.sub(r"^(at )?\d+\(\d+\): ", "", line).rstrip(".")[:300]


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def requested_grammar(options: ConstraintOptions) -> Grammar | None:
    if not (origin := options.constraint_name):
        return None
    try:
        if options.reply_schema is not None:
            return Grammar(origin, f"start: {json_rule(options.reply_schema)}")
        if options.regex:
            return Grammar(origin, f"start: {regex_rule(options.regex)}")
        is_lark = gbnf.is_lark_syntax(options.grammar) and "::=" not in options.grammar
        return Grammar(origin, options.grammar if is_lark else _from_gbnf(options.grammar))
    except Exception as error:  # llguidance's converter raises the base class itself
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise OptionError(f"Invalid {origin}: {str(reason).rstrip('.'):.300}.") from None


def _from_gbnf(source: str) -> str:
    """As llguidance converts it, but for four things: Unicode escapes survive, a dot matches a
    newline, any rule name will do, and a grammar without recursion becomes one lexeme."""
    rules = gbnf.GrammarParser().parse(_GBNF_ESCAPE.sub(_unescaped, source))
    names = {name: f"r{index}" for index, name in enumerate(rules)}
    start = gbnf.RuleNode("root", gbnf.RuleRefNode("root"), "")
    for rule in [start, *rules.values()]:
        rule.comment = ""
        for node in _descendants(rule):
            if isinstance(node, gbnf.RuleRefNode):
                if node.name not in names:
                    raise ValueError(f"there is no rule {node.name!r}")
                node.name = names[node.name]
            elif isinstance(node, gbnf.RegexNode) and node.rx == ".":
                node.rx = "(?s:.)"
    for name, rule in rules.items():
        rule.name = names[name]
    renamed = {rule.name: rule for rule in [start, *rules.values()]}
    gbnf.resolve(renamed)
    return "\n".join(map(str, renamed.values()))


def _unescaped(escape: re.Match[str]) -> str:
    if not escape.lastindex:
        return escape[0]
    code = int(escape[escape.lastindex], 16)
    return chr(code) if code > 0x7F else f"\\x{code:02x}"


def _descendants(node: gbnf.ASTNode) -> Iterator[gbnf.ASTNode]:
    for child in node.children():
        yield child
        yield from _descendants(child)
