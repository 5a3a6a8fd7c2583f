"""The public surface changes only on purpose."""

import click
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from shoal import Client
from shoal_launcher import cli
from shoal_proto import generation_pb2
from shoal_router.api.app import create_api
from tests.release import surface
from tests.release.surface import SURFACES, recorded


@pytest.mark.parametrize("name", SURFACES)
def test_no_promise_is_broken(name):
    assert sorted(recorded(name) - set(SURFACES[name]())) == [], (
        "if users gain by this, add its upgrade step to CHANGELOG.md, "
        "and run `python -m tests.release.surface`"
    )


@pytest.mark.parametrize("name", SURFACES)
def test_every_promise_is_recorded(name):
    new = sorted(set(SURFACES[name]()) - recorded(name))
    assert new == [], "if these are meant to be public, run `python -m tests.release.surface`"


def test_only_a_required_new_flag_is_a_break():
    def lines(*added):
        command = click.Command("batch", params=[*cli.shoal.commands["batch"].params, *added])
        return set(surface.command_lines("shoal batch", command))

    assert lines() < lines(click.Option(["--new"]))
    assert lines() - lines(click.Option(["--new"], required=True))


def test_a_narrower_field_is_a_break():
    document = create_api().openapi()
    document["components"]["schemas"]["GenerateParameters"]["properties"]["stop"]["anyOf"].pop(0)
    broken = recorded("http") - set(surface.openapi_lines(document))
    assert broken == {"GenerateParameters.stop: string"}


def test_a_renumbered_field_is_a_break():
    file = FileDescriptorProto.FromString(generation_pb2.DESCRIPTOR.serialized_pb)
    file.message_type[0].field[0].number = 999
    assert len(recorded("grpc") - set(surface.proto_lines(file))) == 1


def test_a_renamed_argument_is_a_break():
    class Renamed(Client):
        def generate(self, text, **parameters): ...

    broken = set(surface.class_lines("Client", Client)) - set(
        surface.class_lines("Client", Renamed)
    )
    assert "Client.generate takes prompt at 0" in broken


def test_the_schema_promises_no_error_of_fastapis_own_shape():
    assert "HTTPValidationError" not in str(create_api().openapi())
