"""Construction of a term from its task-file entry, validated against the factory's signature."""

import inspect
import re
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec

from safe_agent_deploy.core.config_io import convert
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_sim.common.schema import TermConfig

PYTHON_TERM = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)", re.DOTALL)


def get_term_factories(modules: Sequence[ModuleType]) -> dict[str, Callable[..., Any]]:
    """Return the term factories, by name: the public functions that `modules` define."""
    return {
        name: factory
        for module in modules
        for name, factory in inspect.getmembers(module, inspect.isfunction)
        if factory.__module__ == module.__name__ and not name.startswith("_")
    }


def build_term(
    modules: Sequence[ModuleType],
    context: object,
    entry: TermConfig,
    key: str,
    shared_keys: Sequence[str] = (),
    load: Callable[[str, str], Callable[..., Any]] | None = None,
) -> Any:
    """Call the term factory that `entry` names, with the entry's keys as keyword arguments.

    Args:
        modules: The modules that define the built-in factories.
        context: The factory's first argument.
        entry: `term` and the factory's keyword arguments.
        key: The entry's dotted key, for error messages.
        shared_keys: Keys that are valid in every entry of the section, and read by the caller.
        load: Imports a custom factory by file and function name. None disallows custom terms.
    """
    terms = get_term_factories(modules)
    with error_context(key):
        if "term" not in entry:
            raise UserError(f"the key 'term' is missing; valid: {', '.join(terms)}")
        if load and (match := PYTHON_TERM.fullmatch(str(entry["term"]))):
            factory = load(match["file"], match["function"])
        elif str(entry["term"]) in terms:
            factory = terms[entry["term"]]
        else:
            raise make_unknown_name_error("term", entry["term"], terms)
        fields = {
            parameter.name: _build_field(factory, parameter)
            for parameter in [*inspect.signature(factory).parameters.values()][1:]
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        }
    shared_fields = [(name, Any, None) for name in ("term", *shared_keys) if name not in fields]
    schema = msgspec.defstruct("Entry", [*shared_fields, *fields.values()], kw_only=True)
    arguments = convert(entry, schema, key)
    with error_context(key):
        return factory(context, **{name: getattr(arguments, name) for name in fields})


def _build_field(factory: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Return the `defstruct` field for `parameter`, whose annotation may be arbitrary."""
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    try:
        namespace = SimpleNamespace(__annotations__={"key": hint})
        module_globals = inspect.unwrap(factory).__globals__
        annotation = get_type_hints(namespace, module_globals, include_extras=True)["key"]
        _reject_unsupported_union(annotation)
        msgspec.inspect.type_info(annotation)
    except (NameError, TypeError, AttributeError, SyntaxError) as error:
        raise UserError(f"cannot check `{parameter.name}` against its type: {error}") from None
    if parameter.default is parameter.empty:
        return parameter.name, annotation
    return parameter.name, annotation, msgspec.field(default_factory=lambda: parameter.default)


def _reject_unsupported_union(annotation: Any) -> None:
    """msgspec 0.23 crashes the process on a union of a bounded number and a tuple."""
    origins = [get_origin(argument) for argument in get_args(annotation)]
    if get_origin(annotation) in (Union, UnionType) and Annotated in origins and tuple in origins:
        raise TypeError("use a list in place of the tuple")
    for argument in get_args(annotation):
        _reject_unsupported_union(argument)
