"""The public surface, as lines that each state one promise.

`python -m tests.release.surface` records them in the snapshots. All the
required arguments or fields of a call share one line, so adding a required one breaks that line.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import click
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

import shoal
from shoal_launcher import cli
from shoal_launcher.commands.serve import tgi_launcher
from shoal_proto import generation_pb2
from shoal_router.api.app import create_api

SNAPSHOTS = Path(__file__).with_name("snapshots")
_PROTOCOLS = {"__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def flags():
    commands = {f"shoal {name}": command for name, command in cli.shoal.commands.items()}
    commands["text-generation-launcher"] = tgi_launcher
    for name, command in commands.items():
        yield from command_lines(name, command)


def command_lines(name, command):
    yield f"{name} requires {[each.opts[0] for each in command.params if each.required]}"
    for option in command.params:
        if not isinstance(option, click.Option) or option.hidden:
            continue
        flag, details = f"{name} {option.opts[0]}", option.to_info_dict()
        kind = details["type"]["param_type"].removesuffix("Range")
        yield f"{flag}: {'switch' if option.is_flag else kind}"
        yield from (f"{flag} is also {other}" for other in option.opts[1:])
        yield from (f"{flag} is undone by {other}" for other in option.secondary_opts)
        yield from (f"{flag} accepts {each}" for each in details["type"].get("choices", ()))
        variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or ()
        yield from (f"{flag} reads {variable}" for variable in variables)
        if details["default"] not in (None, False, []):
            yield f"{flag} defaults to {details['default']}"


def http():
    yield from openapi_lines(create_api().openapi())


def openapi_lines(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            bodies = {"takes": operation.get("requestBody", {})} | operation["responses"]
            for when, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    for kind in _kinds(content.get("schema", {})):
                        yield f"{route} {when} {media_type}: {kind}"
    for name, schema in document["components"]["schemas"].items():
        yield f"{name} requires {sorted(schema.get('required', []))}"
        yield from (f"{name} may be {value}" for value in schema.get("enum", ()))
        for field, details in schema.get("properties", {}).items():
            yield from (f"{name}.{field}: {kind}" for kind in _kinds(details))
            if "default" in details:
                yield f"{name}.{field} defaults to {json.dumps(details['default'])}"


def _kinds(schema):
    """The schema's types, one per branch of a union, so that a wider union only adds lines."""
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        return [kind for branch in schema["anyOf"] for kind in _kinds(branch)]
    if "enum" in schema or "const" in schema:
        return [json.dumps(value) for value in schema.get("enum") or [schema["const"]]]
    if isinstance(inner := schema.get("items") or schema.get("additionalProperties"), dict):
        return [f"{schema['type']} of {kind}" for kind in _kinds(inner)]
    return [schema.get("type", "anything")]


def grpc():
    yield from proto_lines(FileDescriptorProto.FromString(generation_pb2.DESCRIPTOR.serialized_pb))


def proto_lines(file):
    for service in file.service:
        for rpc in service.method:
            takes = "stream " * rpc.client_streaming + rpc.input_type
            gives = "stream " * rpc.server_streaming + rpc.output_type
            yield f"{file.package}.{service.name}/{rpc.name}({takes}) returns {gives}"
    yield from _type_lines(file.package, file.message_type, file.enum_type)


def _type_lines(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            if field.label == FieldDescriptorProto.LABEL_REPEATED:
                kind = f"repeated {kind}"
            if field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"
        yield from _type_lines(name, message.nested_type, message.enum_type)


def python():
    for name in shoal.__all__:
        yield name
        if inspect.isclass(value := getattr(shoal, name)):
            yield from class_lines(name, value)


def class_lines(name, kind):
    if issubclass(kind, dict):
        yield from (f"{name}[{key!r}]" for key in kind.__annotations__)
    elif issubclass(kind, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in kind.__mro__[1:-2])
    else:
        is_result = dataclasses.is_dataclass(kind)  # callers read these, and never create one
        for member, value in inspect.getmembers(kind):
            if not member.startswith("_") or (member in _PROTOCOLS and not is_result):
                yield f"{name}.{member}"
                if inspect.isfunction(value):
                    yield from _function_lines(f"{name}.{member}", value)


def _function_lines(name, function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    required = [each.name for each in named if each.default is each.empty]
    yield f"{name} is {'async' if is_async else 'plain'} and requires {required}"
    for index, parameter in enumerate(parameters):
        bare = parameter.replace(annotation=parameter.empty)
        place = f" at {index}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name} takes {bare}{place}"


SURFACES = {surface.__name__: surface for surface in (flags, http, grpc, python)}


def recorded(name):
    path = SNAPSHOTS / f"{name}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


if __name__ == "__main__":
    for name, surface in SURFACES.items():
        lines = sorted(set(surface()))
        (SNAPSHOTS / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
