"""Checks a tool's arguments against a JSON schema. It is imported on use, as it needs an extra."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from clickpen.extras import requires_extra
from clickpen.functions import InvalidArguments, format_validation_errors
from clickpen.llm.messages import ToolCall

with requires_extra("jsonschema", "Tool.from_schema"):
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable


class SchemaValidator:
    """If `strict` is False, a schema that cannot be applied lets any JSON object through."""

    def __init__(self, tool_name: str, schema: dict[str, Any], strict: bool) -> None:
        self._name, self._schema, self._strict = tool_name, schema, strict
        if not strict:
            return
        try:
            _ = self._validator
        except SchemaError as error:
            reason = f"{error.json_path}: {error.message}"
            raise ValueError(f"the schema of {tool_name} is not valid. {reason}") from None
        if schema.get("type", "object") != "object":
            raise ValueError(
                f'the schema of {tool_name} needs "type": "object", with a property for each '
                f"argument, but its type is {schema['type']!r}"
            )

    def check(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments as they were given, or raise `InvalidArguments`."""
        try:
            values = (
                ToolCall("", "", arguments).args if isinstance(arguments, str) else {**arguments}
            )
        except ValueError as error:
            raise self._invalid(f"arguments: Invalid JSON: {error}") from None
        try:
            errors = list(islice(self._validator.iter_errors(values), 20))
        except (SchemaError, Unresolvable, re.error) as error:
            if not self._strict:
                return values
            reason = "a $ref in it leads nowhere" if isinstance(error, Unresolvable) else str(error)
            raise self._invalid(f"Its schema cannot be applied: {reason}") from error
        if errors:
            problems = [{"loc": error.absolute_path, "msg": error.message} for error in errors]
            raise self._invalid(format_validation_errors(problems, "arguments"))
        return values

    def _invalid(self, reason: str) -> InvalidArguments:
        return InvalidArguments(f"{self._name} did not run. {reason}")

    @cached_property
    def _validator(self) -> Any:
        cls = validators.validator_for(self._schema, default=Draft202012Validator)
        cls.check_schema(self._schema)
        return cls(self._schema, registry=Registry())  # An empty registry fetches no remote $ref.
